#include "cli/commands/console.h"

#include <nlohmann/json.hpp>

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "base/error.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/values.h"
#include "cli/terminal/answer_printer.h"
#include "server/generation/generation.h"

namespace winnow {
namespace {

// Times one answer as its reader sees it.
class Speedometer {
 public:
  explicit Speedometer(const Engine& engine) : engine_(engine), before_(engine.Stats()) {}

  // `usage` includes the tokens that have just come.
  void Mark(const Usage& usage) {
    last_ = Clock::now();
    if (first_tokens_ > 0) return;
    first_ = last_;
    first_tokens_ = usage.completion_tokens;
  }

  std::string Report(const Usage& usage) const {
    const auto later = static_cast<double>(usage.completion_tokens - first_tokens_);
    std::string report = DescribeSpeed(usage.prompt_tokens, Seconds(first_ - start_), usage.completion_tokens,
                                       later > 0 ? later / Seconds(last_ - first_) : 0);
    const EngineStats after = engine_.Stats();
    if (const int64_t drafted = after.draft_tokens - before_.draft_tokens; drafted > 0) {
      const auto accepted = static_cast<double>(after.accepted_tokens - before_.accepted_tokens);
      report += fmt::format("; {:.1f}% of {} drafts accepted, {:.2f} tokens a step",
                            100 * accepted / static_cast<double>(drafted), drafted,
                            1 + accepted / static_cast<double>(after.drafts - before_.drafts));
    }
    return report;
  }

 private:
  const Engine& engine_;
  EngineStats before_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point first_ = start_;
  Clock::time_point last_ = start_;
  int64_t first_tokens_ = 0;
};

AnswerPiece PieceOf(const ChoiceEvent& event, bool is_parsed) {
  AnswerPiece piece{.text = event.text, .content = is_parsed ? "" : event.text};
  for (const ReplyPart& part : event.parts) {
    (part.kind == ReplyPart::Kind::kReasoning ? piece.reasoning : piece.content) += part.text;
  }
  return piece;
}

}  // namespace

void Console::Declare(const Flags& flags) {
  flags.Value("--system", "TEXT", "A system message", [this](const std::string& value) { system_ = value; });
  flags.Value("--max-tokens", "SIZE", "The longest answer (the rest of the context)",
              [this](const std::string& value) { max_tokens_ = ParseCount(value); });
  const auto declare_sampling = [&](const std::string& flag, const char* field, const char* help) {
    flags.Value(flag, "N", help,
                [this, field](const std::string& value) { sampling_.emplace_back(field, ParseNumber(value)); });
  };
  declare_sampling("--temperature", "temperature", "0 is greedy (the model's default)");
  declare_sampling("--top-p", "top_p", "Sample within this much probability (the model's default)");
  declare_sampling("--top-k", "top_k", "Sample among this many tokens (the model's default)");
  DeclareModelFlags(flags, source_, options_);
}

void Console::LoadModel() {
  // With one answer at a time, room for more would only cost memory, and time to record graphs.
  if (!options_.engine.max_num_seqs) options_.engine.max_num_seqs = 1;
  source_.Locate(options_);
  model_ = std::make_unique<ServedModel>(options_);
}

Json Console::SamplingFields() const {
  Json fields = Json::object();
  for (const auto& [name, value] : sampling_) fields[name] = value;
  return fields;
}

Json Console::ChatRequest(const std::vector<Message>& conversation) const {
  Json request = SamplingFields();
  if (max_tokens_) request["max_tokens"] = *max_tokens_;
  Json& messages = request["messages"];
  if (system_) messages.push_back({{"role", "system"}, {"content", *system_}});
  for (const auto& [role, content] : conversation) messages.push_back({{"role", role}, {"content", content}});
  return request;
}

std::string Console::Reply(const std::vector<Message>& conversation, const std::atomic<bool>& stop) {
  const Json fields = ChatRequest(conversation);
  GenerationRequest request = ReadGenerationRequest(JsonObject(fields), *model_);
  request.prompts.push_back(model_->EncodeChat(JsonObject(fields)));
  request.syntax = {.reasoning = model_->RequirePrompter().options().parse_reasoning.value_or(false)};
  return Generate(std::move(request), stop);
}

void Console::Continue(const std::string& text) {
  if (system_) throw Error("--system needs the chat template, which --raw leaves out");
  const Json fields = SamplingFields();
  GenerationRequest request = ReadGenerationRequest(JsonObject(fields), *model_);
  request.prompts.push_back(model_->RequireTokenizer("--prompt").Encode(text, /*add_special_tokens=*/true));
  Generate(std::move(request), /*stop=*/false);
}

std::string Console::Generate(GenerationRequest request, const std::atomic<bool>& stop) {
  constexpr std::chrono::milliseconds kStopPeriod{50};  // A signal's handler cannot notify.
  request.settings.max_tokens = max_tokens_;
  request.stream = true;
  const bool is_parsed = request.syntax.has_value();

  Speedometer speedometer(model_->engine());
  std::mutex mutex;
  std::condition_variable wake;
  bool woken = false;
  Generation generation(*model_, std::move(request), [&] {
    const std::scoped_lock lock(mutex);
    woken = true;
    wake.notify_one();
  });
  generation.Start();
  AnswerPrinter printer;
  while (!generation.finished() && !stop) {
    if (const std::optional<ChoiceEvent> event = generation.Next()) {
      speedometer.Mark(generation.usage());
      printer.Print(PieceOf(*event, is_parsed));
    } else {
      std::unique_lock lock(mutex);
      wake.wait_for(lock, kStopPeriod, [&] { return std::exchange(woken, false); });
    }
  }
  printer.End(generation.finished() ? speedometer.Report(generation.usage()) : "Stopped");
  return printer.content();
}

}  // namespace winnow
