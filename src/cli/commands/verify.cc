#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "cli/commands/commands.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/values.h"
#include "engine/diagnostics/verification.h"

namespace winnow {
namespace {

constexpr int kMaxTokens = 1 << 20;
constexpr int kShortPrompt = 32;
constexpr int kDenseThreshold = 256;  // Stands in for index_topk where there is none.

std::string RandomSentence(std::mt19937& random) {
  const auto pick = [&](auto... words) { return std::array{words...}[random() % sizeof...(words)]; };
  const char* time = pick("One morning", "That night", "After the storm", "In the spring", "Much later");
  const char* subject = pick("the fox", "an old sailor", "the baker", "a young goat", "the king's daughter");
  const char* verb = pick("found", "lost", "painted", "asked about", "carried", "sold");
  const char* object = pick("a red boat", "the key", "three apples", "a letter", "the broken clock");
  const char* place = pick("by the river", "in the market", "under the hill", "at home", "near the mill");
  return fmt::format("{}, {} {} {} {}. ", time, subject, verb, object, place);
}

// Without a tokenizer, they are random ids.
std::vector<int32_t> MakePrompt(int length, const Tokenizer* tokenizer, int vocabulary) {
  std::mt19937 random(length);
  std::vector<int32_t> prompt;
  if (tokenizer != nullptr) {
    std::string text;
    for (int words = 0; words < length; words += 8) text += RandomSentence(random);
    prompt = tokenizer->Encode(text, /*add_special_tokens=*/true);
  }
  while (std::ssize(prompt) < length) prompt.push_back(static_cast<int32_t>(random() % vocabulary));
  prompt.resize(length);
  return prompt;
}

// The first stays short of index_topk, the second passes it while decoding, and the others start beyond it.
std::vector<Request> MakeRequests(const ServingOptions& options, int max_tokens) {
  const Checkpoint checkpoint(options.engine.model, LoadFormat::kDummy, options.engine.hf_overrides);
  const ModelConfig& config = checkpoint.config();
  std::optional<Tokenizer> tokenizer;
  if (!options.skip_tokenizer_init) tokenizer.emplace(options.tokenizer.value_or(options.engine.model));

  const int threshold = config.index_top_k > 0 ? config.index_top_k : kDenseThreshold;
  std::vector<Request> requests;
  const auto add = [&](int length, const Sampling& sampling) {
    requests.push_back({.prompt = MakePrompt(length, tokenizer ? &*tokenizer : nullptr, config.vocabulary),
                        .sampling = sampling,
                        .seed = options.engine.seed.value_or(0) + requests.size(),
                        .max_tokens = max_tokens,
                        .ignore_eos = true,
                        .logprobs = 0});
  };
  add(kShortPrompt, {});
  add(std::max(threshold - max_tokens / 2, 1), {.temperature = 1, .top_p = 0.95F});
  add(threshold + kShortPrompt, {.temperature = 0.7F, .top_k = 40, .frequency_penalty = 0.5F});
  add(threshold * 3 / 2 + kShortPrompt, {});
  return requests;
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json ToJson(const Answer& answer) {
  return {{"tokens", answer.tokens},
          {"logprobs", answer.logprobs},
          {"error", answer.error},
          {"cached_tokens", answer.cached_tokens}};
}

bool IsEager(const EngineOptions& options) { return options.Graphs(/*on_gpu=*/true) == GraphMode::kNone; }

Json ToJson(const Trial& trial) {
  const EngineOptions& options = trial.options;
  return {{"device", trial.device},
          {"pipeline_parallel_size", options.pipeline_parallel_size},
          {"tensor_parallel_size", options.tensor_parallel_size},
          {"decode_context_parallel_size", options.decode_context_parallel_size},
          {"device_ids", RankGpus(options)},
          {"layer_partition", OrNull(options.layer_partition)},
          {"cuda_capability", OrNull(options.device.cuda_capability)},
          {"cuda_capabilities", options.cuda_capabilities},
          {"max_num_batched_tokens", OrNull(options.max_num_batched_tokens)},
          {"enforce_eager", IsEager(options)},
          {"num_speculative_tokens", options.num_speculative_tokens},
          {"method", NameOf(options.speculation.method)},
          {"prompt_lookup_min", options.speculation.lookup.min},
          {"prompt_lookup_max", options.speculation.lookup.max},
          {"adaptive", options.speculation.adaptive},
          {"waves", options.speculation.waves},
          {"tokens_per_second", trial.tokens_per_second},
          {"rounds", trial.stats.drafts},
          {"draft_tokens", trial.stats.draft_tokens},
          {"accepted_per_position", trial.stats.accepted_per_position}};
}

bool Agrees(const Comparison& comparison) { return comparison.verdict.agrees; }

Json ToJson(const Verification& result, const std::vector<Request>& requests) {
  Json comparisons = Json::array();
  for (const auto& [request, together, answer, verdict] : result.comparisons) {
    comparisons.push_back({{"prompt_tokens", requests[request].prompt.size()},
                           {"temperature", requests[request].sampling.temperature},
                           {"together", together},
                           {"agrees", verdict.agrees},
                           {"first_difference", OrNull(verdict.first_difference)},
                           {"mean_error", OrNull(verdict.mean_error)},
                           {"given", ToJson(answer)},
                           {"plainest", ToJson(result.plainest.answers[request])}});
  }
  Json layers = Json::array();
  for (const auto& [layer, gpu, rows, error, agrees] : result.layers) {
    layers.push_back({{"layer", layer}, {"gpu", gpu}, {"rows", rows}, {"error", error}, {"agrees", agrees}});
  }
  return {{"agrees", std::ranges::all_of(result.comparisons, Agrees) &&
                         std::ranges::all_of(result.layers, &LayerDifference::agrees)},
          {"given", ToJson(result.given)},
          {"plainest", ToJson(result.plainest)},
          {"comparisons", comparisons},
          {"layers", layers}};
}

void PrintSetup(const char* name, const Trial& trial) {
  const EngineOptions& options = trial.options;
  const int dcp = options.decode_context_parallel_size;
  fmt::print("{:<11}{:.1f} tokens/s: -pp {}, -tp {}{}, {} drafts, {}, on {}\n", name, trial.tokens_per_second,
             options.pipeline_parallel_size, options.tensor_parallel_size, dcp > 1 ? fmt::format(", -dcp {}", dcp) : "",
             options.num_speculative_tokens, IsEager(options) ? "eager" : "graphs", trial.device);
}

void Print(const Verification& result, const std::vector<Request>& requests) {
  PrintSetup("Given", result.given);
  PrintSetup("Plainest", result.plainest);
  if (result.plainest.tokens_per_second > 0) {
    fmt::print("Speed-up   {:.2f}x\n", result.given.tokens_per_second / result.plainest.tokens_per_second);
  }
  if (const EngineStats& stats = result.given.stats; stats.drafts > 0) {
    const auto accepted = static_cast<double>(stats.accepted_tokens);
    fmt::print("Drafts     {:.1f}% of {} accepted, {:.2f} a round\n",
               100 * accepted / static_cast<double>(stats.draft_tokens), stats.draft_tokens,
               accepted / static_cast<double>(stats.drafts));
  }
  for (const auto& [request, together, answer, verdict] : result.comparisons) {
    if (!verdict.first_difference) continue;
    std::string detail = answer.error.empty() ? result.plainest.answers[request].error : answer.error;
    if (verdict.mean_error) detail = fmt::format("Logprobs differ by {:.3f} on average", *verdict.mean_error);
    fmt::print("{:<11}from token {} after the prompt of {}, run {}. {}\n", verdict.agrees ? "Rounding" : "Mismatch",
               *verdict.first_difference, requests[request].prompt.size(), together ? "beside the others" : "alone",
               detail);
  }
  for (const auto& [layer, gpu, rows, error, agrees] : result.layers) {
    if (agrees) continue;
    fmt::print("Mismatch   layer {} on GPU {} differs from the CPU's by {:.1f}%, in a pass of {} rows\n", layer, gpu,
               100 * error, rows);
  }
  if (!result.layers.empty()) {
    fmt::print("Layers     0 to {} differ from the CPU's by at most {:.1f}%\n", result.layers.back().layer,
               100 * std::ranges::max(result.layers, {}, &LayerDifference::error).error);
  }
  fmt::print("Agreement  {} of {} answers\n", std::ranges::count_if(result.comparisons, Agrees),
             result.comparisons.size());
}

class VerifySetup : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--max-tokens", "N", fmt::format("Of each answer ({})", max_tokens_),
                [this](const std::string& value) { max_tokens_ = ParseInt(value, 1, kMaxTokens); });
    flags.Value("--compare-layers", "N",
                "Compare so many layers on each GPU with the CPU (up to the first with experts)",
                [this](const std::string& value) { layers_ = ParseInt(value, 0); });
    flags.Value("--report", "FILE", fmt::format("Where to write the report, as JSON ({})", report_path_),
                [this](const std::string& value) { report_path_ = value; });
    DeclareModelFlags(flags, source_, options_);
    DeclareServerFlags(flags.Under("Accepted, so that a line for serve can be verified"), server_, options_);
  }

  void Run() override {
    if (server_.cluster.hosts > 1) throw Error("--nnodes is {}, but verify runs on one host", server_.cluster.hosts);
    options_.engine.kv_events.reset();  // A router would take them for those of the server.
    source_.Locate(options_);
    Json report = {{"version", WINNOW_VERSION}, {"model", options_.root}, {"agrees", false}};
    Write(report);  // First, so that a bad path does not waste the runs.
    try {
      const std::vector<Request> requests = MakeRequests(options_, max_tokens_);
      const Verification result = Verify(options_.engine, requests, layers_);
      Print(result, requests);
      report.update(ToJson(result, requests));
    } catch (const std::exception& error) {
      report["error"] = error.what();
      Write(report);
      throw;
    }
    Write(report);
    fmt::print("Report     {}\n", report_path_);
    if (report["agrees"] != true) throw ReportedFailure();
  }

 private:
  void Write(const Json& report) const { WriteTextFile(report_path_, DumpJson(report) + '\n'); }

  ModelSource source_;
  ServingOptions options_;
  ServerOptions server_;
  int max_tokens_ = 128;
  std::optional<int> layers_;
  std::string report_path_ = "winnow-verify.json";
};

}  // namespace

CommandEntry VerifyCommand() {
  return {"verify", "Check that these flags give the plainest set-up's output", std::make_shared<VerifySetup>()};
}

}  // namespace winnow
