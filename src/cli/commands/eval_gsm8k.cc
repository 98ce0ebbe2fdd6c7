#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "cli/client/session.h"
#include "cli/commands/commands.h"
#include "cli/flags/values.h"

// GSM8K as vLLM's own script runs it, so that scores can be set beside those that it has published.
namespace winnow {
namespace {

namespace fs = std::filesystem;
using Text = const std::string&;

struct Problem {
  std::string question;
  std::string answer;
};

// The last run of digits once commas are gone. That script has Python read it, which refuses 05 and takes 00 for 0.
std::optional<std::string> LastNumber(std::string text) {
  constexpr const char* kDigits = "0123456789";
  std::erase(text, ',');
  const size_t last = text.find_last_of(kDigits);
  if (last == std::string::npos) return std::nullopt;
  const size_t first = text.find_last_not_of(kDigits, last) + 1;
  std::string digits = text.substr(first, last + 1 - first);
  if (digits.front() != '0') return digits;
  return digits.find_first_not_of('0') == std::string::npos ? std::optional<std::string>("0") : std::nullopt;
}

std::vector<Problem> ReadProblems(const fs::path& path) {
  std::vector<Problem> problems;
  ReadJsonLines(path, [&](const JsonObject& row) {
    problems.push_back({row.Get<std::string>("question"), row.Get<std::string>("answer")});
    if (!LastNumber(problems.back().answer)) throw Error("answer has no number");
  });
  if (problems.empty()) throw Error("{} has no problems", path.string());
  return problems;
}

fs::path FindShots(const fs::path& data) {
  std::vector<fs::path> found;
  for (const auto& entry : fs::directory_iterator(absolute(data).parent_path())) {
    const fs::path& path = entry.path();
    if (path.filename().string().starts_with("train") && path.extension() == ".jsonl") found.push_back(path);
  }
  if (found.size() == 1) return found.front();
  throw Error("--train is required, since there are {} files called train*.jsonl beside --data", found.size());
}

struct Attempt {
  Attempt(const Exchange& exchange, bool chat) : error(exchange.error) {
    if (!error.empty()) return;
    try {
      const Json body = ParseJsonObject(exchange.response, "The reply");
      const std::vector<JsonObject> choices = JsonObject(body).Objects("choices");
      if (choices.empty()) throw Error("The reply has no choices");
      const JsonObject& choice = choices.front();
      text = chat ? JsonObject(choice.Require("message"), "message").Find<std::string>("content").value_or("")
                  : choice.Get<std::string>("text");
      capped = choice.Find<std::string>("finish_reason") == "length";
      if (const auto usage = JsonObject(body).Find<JsonObject>("usage"))
        tokens = usage->Find<int64_t>("completion_tokens").value_or(0);
    } catch (const Error& failure) {
      error = failure.what();
    }
  }

  std::string error;
  std::string text;
  bool capped = false;
  int64_t tokens = 0;
};

class EvalGsm8k : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--data", "FILE", "GSM8K's test.jsonl (required)", [this](Text value) { data_ = value; });
    flags.Value("--train", "FILE", "Its first rows are the examples (train*.jsonl beside --data)",
                [this](Text value) { train_ = value; });
    flags.Value("--num-shots", "N", "Examples (5)", [this](Text value) { shots_ = ParseInt(value, 0); });
    flags.Value("--num-questions", "N", "The first so many (all)", [this](Text value) { most_ = ParseCount(value); });
    flags.Value("--max-tokens", "SIZE", "Of an answer (256)",
                [this](Text value) { fields_["max_tokens"] = ParseCount(value); });
    flags.Value("--temperature", "N", "(0)", [this](Text value) { fields_["temperature"] = ParseNumber(value); });
    flags.Value("--seed", "N", "(42)", [this](Text value) { fields_["seed"] = ParseInt(value, 0); });
    flags.Switch("--chat", "Send the prompt as a user's message, and score the reply's content", chat_);
    session_.Declare(flags);
  }

  void Run() override {
    if (data_.empty()) throw Error("--data is required");
    std::vector<Problem> problems = ReadProblems(data_);
    problems.resize(std::min(problems.size(), most_));
    const std::string examples = Examples();
    session_.Open();

    std::vector<Exchange> batch;
    batch.reserve(problems.size());
    for (const Problem& problem : problems) {
      batch.push_back(
          session_.Request(chat_, fmt::format("{}Question: {}\nAnswer:", examples, problem.question), fields_));
    }
    const std::optional<Acceptance> acceptance = session_.Send(batch, "Answered");
    Json results = Score(problems, batch);
    AddAcceptance(acceptance, results["summary"]);
    Print(results["summary"]);
    session_.Save(results);
    for (const Json& answer : results["answers"]) {
      if (answer["error"].is_string())
        throw Error("Some requests failed. The first: {}", answer["error"].get<std::string>());
    }
  }

 private:
  std::string Examples() const {
    if (shots_ == 0) return "";
    const fs::path path = train_.empty() ? FindShots(data_) : train_;
    const std::vector<Problem> rows = ReadProblems(path);
    if (rows.size() < shots_) throw Error("--num-shots is {}, but {} has {} rows", shots_, path.string(), rows.size());
    std::string text;
    for (size_t i = 0; i < shots_; ++i)
      text += fmt::format("Question: {}\nAnswer: {}\n\n", rows[i].question, rows[i].answer);
    return text;
  }

  Json Score(const std::vector<Problem>& problems, const std::vector<Exchange>& batch) const {
    Json answers;
    int correct = 0;
    int invalid = 0;
    int capped = 0;
    int64_t tokens = 0;
    for (size_t i = 0; i < problems.size(); ++i) {
      const Attempt attempt(batch[i], chat_);
      const std::optional<std::string> number = LastNumber(attempt.text);
      const std::string label = *LastNumber(problems[i].answer);
      correct += number == label ? 1 : 0;
      invalid += number ? 0 : 1;
      capped += attempt.capped ? 1 : 0;
      tokens += attempt.tokens;
      answers.push_back({{"text", attempt.text},
                         {"number", number ? Json(*number) : Json()},
                         {"label", label},
                         {"capped", attempt.capped},
                         {"error", attempt.error.empty() ? Json() : Json(attempt.error)}});
    }
    const auto count = static_cast<double>(problems.size());
    const double accuracy = correct / count;
    const Json summary = {
        {"questions", problems.size()}, {"correct", correct},
        {"accuracy", accuracy},         {"standard_error", std::sqrt(accuracy * (1 - accuracy) / count)},
        {"invalid", invalid},           {"capped", capped},
        {"output_tokens", tokens},      {"duration", std::ranges::max_element(batch, {}, &Exchange::ended)->ended}};
    return {{"summary", summary}, {"answers", answers}};
  }

  static void Print(const Json& summary) {
    const auto of = [&](const char* name) { return summary[name].get<double>(); };
    fmt::print("Accuracy  {:.1f}% ± {:.1f} ({:.0f} of {:.0f})\n", 100 * of("accuracy"), 100 * of("standard_error"),
               of("correct"), of("questions"));
    fmt::print("Invalid   {:.0f}\nCapped    {:.0f}\n", of("invalid"), of("capped"));
    fmt::print("Output    {:.0f} tokens in {:.1f} s\n", of("output_tokens"), of("duration"));
    if (!summary.contains("spec_decode_acceptance_rate")) return;
    fmt::print("Drafts    {:.1f}% accepted, {:.2f} tokens a round\n", of("spec_decode_acceptance_rate"),
               of("spec_decode_acceptance_length"));
  }

  Session session_{"gsm8k"};
  fs::path data_;
  fs::path train_;
  size_t shots_ = 5;
  size_t most_ = SIZE_MAX;
  bool chat_ = false;
  Json fields_ = {{"temperature", 0},
                  {"max_tokens", 256},
                  {"seed", 42},
                  {"stop", Json::array({"Question", "Assistant:", "<|separator|>"})}};
};

}  // namespace

CommandEntry EvalGsm8kCommand() {
  return {"gsm8k", "Score any OpenAI-compatible server on grade-school mathematics", std::make_shared<EvalGsm8k>()};
}

}  // namespace winnow
