#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "checkpoint/locate.h"
#include "cli/client/figures.h"
#include "cli/client/random_prompts.h"
#include "cli/client/session.h"
#include "cli/commands/commands.h"
#include "cli/flags/values.h"
#include "server/reply/reply.h"

namespace winnow {
namespace {

using Text = const std::string&;

struct Prompt {
  std::string text;
  int output_tokens;
};

// Each figure's median over the repeats, and its least and greatest.
Json Summarize(const Json& repeats) {
  Json values;
  for (const Json& repeat : repeats) {
    for (const auto& figure : repeat["figures"].items()) values[figure.key()].push_back(figure.value());
  }
  Json summary;
  for (const auto& figure : values.items()) {
    const auto each = figure.value().get<std::vector<double>>();
    summary[figure.key()] = {
        {"median", Percentile(each, 50)}, {"min", std::ranges::min(each)}, {"max", std::ranges::max(each)}};
  }
  return summary;
}

void PrintSummary(const Json& summary) {
  fmt::print("{:<32}{:>12}{:>12}{:>12}\n", "", "Median", "Least", "Greatest");
  for (const auto& figure : summary.items()) {
    const auto of = [&](const char* key) { return figure.value()[key].get<double>(); };
    fmt::print("{:<32}{:>12.2f}{:>12.2f}{:>12.2f}\n", FigureLabel(figure.key()), of("median"), of("min"), of("max"));
  }
}

class BenchServe : public Command {
 public:
  void Declare(const Flags& flags) override {
    DeclareLoad(flags);
    DeclarePrompts(flags.Under("Prompts"));
    session_.Declare(flags);
    for (const char* name : {"--save-result", "--save-detailed"}) {
      flags.Under("Record").Idle(name, Arity::kSwitch, "Every request's times are always saved");
    }
  }

  void Run() override {
    if (custom_.value_or(dataset_.has_value()) != dataset_.has_value()) {
      throw Error("--dataset-name custom and --dataset-path go together");
    }
    if (dataset_) ReadDataset();
    session_.Open();
    if (!dataset_) LoadTokenizer();

    if (warmups_ > 0) {
      std::vector<Exchange> batch = MakeBatch(warmups_, /*round=*/0);
      session_.Send(batch, "Warmed up with");
    }
    Json repeats;
    for (int round = 1; round <= repeats_; ++round) repeats.push_back(Repeat(round));
    const Json summary = Summarize(repeats);
    PrintSummary(summary);
    session_.Save({{"workload", Workload()}, {"summary", summary}, {"repeats", repeats}});
    if (!first_error_.empty()) throw Error("Some requests failed. The first: {}", first_error_);
  }

 private:
  void DeclareLoad(const Flags& flags) {
    flags.Value("--backend", "NAME", "openai or vllm for completions, or openai-chat (openai)",
                [this](Text value) { chat_ = ParseChoice(value, {"openai-chat", "openai", "vllm"}) == 0; });
    flags.Value("--endpoint", "PATH", "/v1/completions or /v1/chat/completions, to the same effect",
                [this](Text value) { chat_ = ParseChoice(value, {"/v1/chat/completions", "/v1/completions"}) == 0; });
    Count(flags, "--num-prompts", "Requests in a repeat", prompts_, 1);
    Count(flags, "--repeats", "Times that they are sent", repeats_, 1);
    Count(flags, "--num-warmups", "Requests before the first repeat", warmups_, 0);
    flags.Value("--request-rate", "N", "Poisson arrivals a second (inf)", [this](Text value) {
      if (value != "inf") rate_ = ParseNumber(value);
      if (rate_ && *rate_ <= 0) throw Error("must be above 0, not {}", value);
    });
    flags.Switch("--ignore-eos", "Generate each whole output length (on for random prompts)", ignore_eos_);
    flags.Value("--temperature", "N", "(the server's)",
                [this](Text value) { sampling_["temperature"] = ParseNumber(value); });
    flags.Value("--top-p", "N", "(the server's)", [this](Text value) { sampling_["top_p"] = ParseNumber(value); });
    flags.Value("--top-k", "N", "(the server's)", [this](Text value) { sampling_["top_k"] = ParseInt(value, -1); });
    Count(flags, "--seed", "Of the prompts and arrivals", seed_, 0);
  }

  void DeclarePrompts(const Flags& flags) {
    flags.Value("--dataset-name", "NAME", "random or custom (random, unless there is a path)",
                [this](Text value) { custom_ = ParseChoice(value, {"random", "custom"}) == 1; });
    flags.Value("--dataset-path", "FILE", R"(Lines of {"prompt": ...}, which may have "output_tokens")",
                [this](Text value) { dataset_ = value; });
    Count(flags, "--custom-output-len", "For the lines that have not", custom_output_, 1);
    Count(flags, "--random-input-len", "Tokens", input_, 1);
    Count(flags, "--random-output-len", "Tokens", output_, 1);
    Count(flags, "--random-prefix-len", "More tokens, which all prompts start with", prefix_, 0);
    flags.Value("--random-range-ratio", "R", "Lengths vary evenly by this share, each way (0)", [this](Text value) {
      range_ = ParseNumber(value);
      if (range_ < 0 || range_ >= 1) throw Error("must be at least 0 and below 1, not {}", value);
    });
    flags.Value("--tokenizer", "MODEL", "A folder or hub id, for random prompts (the served model's)",
                [this](Text value) { tokenizer_name_ = value; });
  }

  static void Count(const Flags& flags, const char* name, const char* help, int& count, int least) {
    flags.Value(name, "N", fmt::format("{} ({})", help, count),
                [&count, least](Text value) { count = value == "0" ? ParseInt(value, least) : ParseCount(value); });
  }

  void ReadDataset() {
    ReadJsonLines(*dataset_, [&](const JsonObject& row) {
      lines_.push_back({row.Get<std::string>("prompt"), row.FindInt("output_tokens", 1).value_or(custom_output_)});
    });
    if (lines_.empty()) throw Error("{} has no prompts", *dataset_);
  }

  void LoadTokenizer() {
    try {
      tokenizer_.emplace(Locate(tokenizer_name_.value_or(session_.root()), {.tokenizer = true}));
    } catch (const Error& error) {
      throw Error("Random prompts need the model's tokenizer: see --tokenizer. {}", error.what());
    }
  }

  // Each round has its own random prompts and its own salt, so that none finds an earlier one's in a prefix cache.
  std::vector<Exchange> MakeBatch(int count, int round) const {
    std::seed_seq seeds{seed_, round};
    std::mt19937_64 random(seeds);
    const auto near = [&](int length) {
      const auto least = std::max(static_cast<int64_t>(length * (1 - range_)), int64_t{1});
      const auto most = static_cast<int64_t>(std::ceil(length * (1 + range_)));
      return static_cast<int>(least + random() % (most - least + 1));
    };
    std::optional<RandomPrompts> texts;
    if (tokenizer_) texts.emplace(*tokenizer_, prefix_, random);

    Json fields = sampling_;
    fields["stream"] = true;
    fields["stream_options"]["include_usage"] = true;
    if (IgnoresEos()) fields["ignore_eos"] = true;
    if (session_.speaks_vllm()) fields["cache_salt"] = NewId("");
    std::vector<Exchange> batch;
    double due = 0;
    for (int i = 0; i < count; ++i) {
      const Prompt prompt =
          texts ? Prompt{texts->Next(near(input_), random), near(output_)} : lines_[i % lines_.size()];
      fields[chat_ ? "max_completion_tokens" : "max_tokens"] = prompt.output_tokens;
      batch.emplace_back(session_.Request(chat_, prompt.text, fields)).due = due;
      if (rate_) due += std::exponential_distribution(*rate_)(random);
    }
    return batch;
  }

  Json Repeat(int round) {
    std::vector<Exchange> batch = MakeBatch(prompts_, round);
    const std::optional<Acceptance> acceptance = session_.Send(batch, fmt::format("Repeat {}: served", round));
    const std::vector<RequestTiming> timings(batch.begin(), batch.end());
    Json repeat = {{"figures", ComputeFigures(timings)}};
    AddAcceptance(acceptance, repeat["figures"]);
    for (const RequestTiming& timing : timings) {
      if (first_error_.empty()) first_error_ = timing.error;
      repeat["requests"].push_back({{"sent", timing.sent},
                                    {"chunks", timing.chunks},
                                    {"input_tokens", timing.input_tokens},
                                    {"output_tokens", timing.output_tokens},
                                    {"error", timing.error.empty() ? Json() : Json(timing.error)}});
    }
    return repeat;
  }

  bool IgnoresEos() const { return ignore_eos_.value_or(!dataset_); }

  // What must be the same for two runs to be compared.
  Json Workload() const {
    Json workload = {{"backend", chat_ ? "openai-chat" : "openai"},
                     {"num_prompts", prompts_},
                     {"max_concurrency", session_.max_concurrency().value_or(prompts_)},
                     {"request_rate", rate_ ? Json(*rate_) : Json("inf")},
                     {"ignore_eos", IgnoresEos()},
                     {"sampling", sampling_},
                     {"extra_body", session_.extra_body()}};
    workload.update(dataset_ ? Json{{"dataset_path", *dataset_}, {"custom_output_len", custom_output_}}
                             : Json{{"random_input_len", input_},
                                    {"random_output_len", output_},
                                    {"random_prefix_len", prefix_},
                                    {"random_range_ratio", range_}});
    return workload;
  }

  Session session_{"bench-serve"};
  bool chat_ = false;
  int prompts_ = 100;
  int repeats_ = 3;
  int warmups_ = 1;
  int seed_ = 0;
  std::optional<double> rate_;
  std::optional<bool> ignore_eos_;
  Json sampling_ = Json::object();

  std::optional<bool> custom_;
  std::optional<std::string> dataset_;
  int custom_output_ = 256;
  std::vector<Prompt> lines_;

  int input_ = 1024;
  int output_ = 128;
  int prefix_ = 0;
  double range_ = 0;
  std::optional<std::string> tokenizer_name_;
  std::optional<Tokenizer> tokenizer_;

  std::string first_error_;
};

}  // namespace

CommandEntry BenchServeCommand() {
  return {"serve", "Measure the latency and throughput of any OpenAI-compatible server",
          std::make_shared<BenchServe>()};
}

}  // namespace winnow
