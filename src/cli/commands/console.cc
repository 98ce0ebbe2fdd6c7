#include "cli/commands/console.h"

#include <nlohmann/json.hpp>

#include <atomic>
#include <cstdio>

#include "base/error.h"
#include "base/file.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/values.h"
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
    std::string report = fmt::format("{} prompt tokens in {:.1f} ms; {} tokens", usage.prompt_tokens,
                                     Seconds(first_ - start_) * 1e3, usage.completion_tokens);
    if (const auto later = static_cast<double>(usage.completion_tokens - first_tokens_); later > 0) {
      report += fmt::format(" at {:.1f} tokens/s", later / Seconds(last_ - first_));
    }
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

void Print(std::string_view text) {
  fmt::print("{}", text);
  FlushStandardOutput();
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
  source_.Locate(options_);
  // With one answer at a time, room for more would only cost memory, and time to record graphs.
  if (!options_.engine.max_num_seqs) options_.engine.max_num_seqs = 1;
  model_ = std::make_unique<ServedModel>(options_);
}

std::string Console::Reply(const std::vector<Message>& conversation) {
  Json request;
  Json& messages = request["messages"];
  if (system_) messages.push_back({{"role", "system"}, {"content", *system_}});
  for (const auto& [role, content] : conversation) messages.push_back({{"role", role}, {"content", content}});
  return Generate(model_->EncodeChat(JsonObject(request)));
}

std::string Console::Continue(const std::string& text) {
  if (system_) throw Error("--system needs the chat template, which --raw leaves out");
  return Generate(model_->RequireTokenizer("--prompt").Encode(text, /*add_special_tokens=*/true));
}

std::string Console::Generate(std::vector<int32_t> prompt) {
  Json fields = Json::object();
  for (const auto& [name, value] : sampling_) fields[name] = value;
  GenerationRequest request = ReadGenerationRequest(JsonObject(fields), *model_);
  request.prompts.push_back(std::move(prompt));
  request.settings.max_tokens = max_tokens_;
  request.stream = true;

  Speedometer speedometer(model_->engine());
  std::atomic_flag woken;
  Generation generation(*model_, std::move(request), [&woken] {
    woken.test_and_set();
    woken.notify_one();
  });
  generation.Start();
  std::string answer;
  while (!generation.finished()) {
    woken.wait(false);
    woken.clear();
    while (const std::optional<ChoiceEvent> event = generation.Next()) {
      speedometer.Mark(generation.usage());
      Print(event->text);
      answer += event->text;
    }
  }
  Print("\n");
  fmt::print(stderr, "[{}]\n", speedometer.Report(generation.usage()));
  return answer;
}

}  // namespace winnow
