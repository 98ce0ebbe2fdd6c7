#include "engine/diagnostics/verification.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <future>
#include <memory>
#include <set>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/executor/ranks.h"
#include "engine/plan/memory_plan.h"

namespace winnow {
namespace {

using Clock = std::chrono::steady_clock;

// As for the bundled model against its reference values, where rounding alone gives up to 0.06.
constexpr double kTolerance = 0.10;

// Its logprobs start with those of the prompt, if they were asked for.
struct TimedAnswer : Answer {
  Clock::time_point first;
  Clock::time_point last;
};

std::future<TimedAnswer> Start(Engine& engine, const Request& request) {
  const auto done = std::make_shared<std::promise<TimedAnswer>>();
  std::future<TimedAnswer> result = done->get_future();
  engine.Submit(request, [done, answer = TimedAnswer()](const Update& update) mutable {
    answer.last = Clock::now();
    if (answer.tokens.empty()) answer.first = answer.last;
    answer.tokens.insert(answer.tokens.end(), update.tokens.begin(), update.tokens.end());
    for (const Logprobs& logprobs : update.prompt_logprobs) answer.logprobs.push_back(logprobs.chosen.logprob);
    for (const Logprobs& logprobs : update.logprobs) answer.logprobs.push_back(logprobs.chosen.logprob);
    answer.error = update.error;
    answer.cached_tokens = update.cached_tokens;
    if (update.finish_reason) done->set_value(std::move(answer));
  });
  return result;
}

Trial RunInTurn(Engine& engine, const EngineOptions& options, const std::vector<Request>& requests) {
  Trial trial{.options = options, .device = engine.info().device_name};
  std::chrono::duration<double> decoding{};
  int64_t decoded = 0;
  for (const Request& request : requests) {
    const TimedAnswer answer = Start(engine, request).get();
    decoding += answer.last - answer.first;
    decoded += std::max<int64_t>(std::ssize(answer.tokens) - 1, 0);
    trial.answers.push_back(answer);
  }
  trial.tokens_per_second = decoding.count() > 0 ? static_cast<double>(decoded) / decoding.count() : 0;
  trial.stats = engine.Stats();
  return trial;
}

// Offloaded experts round as the CPU does, so another run agrees only if the same layers are offloaded.
void KeepOffloadedLayers(const MemoryPlan& plan, EngineOptions& options) {
  if (!plan.capacity.offloads) {
    options.offload = {};
    return;
  }
  std::vector<int> stage_layers;
  for (const RankPlan& rank : plan.ranks) {
    options.offload.layers.push_back(rank.offloaded_layers);
    if (rank.shard.rank == 0) stage_layers.push_back(rank.layers.end - rank.layers.begin);
  }
  options.layer_partition = fmt::format("{}", fmt::join(stage_layers, ","));
}

// Returns whether it ran on GPUs.
bool RunGiven(const EngineOptions& options, const std::vector<Request>& requests, Verification& result) {
  Ranks ranks = OpenRanks(options);
  const bool on_gpu = ranks.devices.front()->IsGpu();
  const MemoryPlan plan = PlanMemory(options, OpenCheckpoint(options), ranks.hardware);
  Engine engine(options, std::move(ranks));
  result.given = RunInTurn(engine, options, requests);
  // Its default depends on the drafts and stages, and a GPU may round other chunks in another way.
  result.given.options.max_num_batched_tokens = plan.capacity.rows;
  KeepOffloadedLayers(plan, result.given.options);

  std::vector<std::future<TimedAnswer>> started;
  for (size_t i = 0; i < requests.size(); ++i) {
    result.comparisons.push_back({.request = i, .answer = result.given.answers[i]});
    Request again = requests[i];
    if (i + 1 < requests.size()) again.cache_salt += "together";
    started.push_back(Start(engine, again));
  }
  for (size_t i = 0; i < requests.size(); ++i) {
    result.comparisons.push_back({.request = i, .together = true, .answer = started[i].get()});
  }
  return on_gpu;
}

EngineOptions Plainest(EngineOptions options, int context) {
  options.num_speculative_tokens = 0;
  options.speculation = {};
  options.enable_prefix_caching = false;
  options.kv_offloading_bytes = 0;
  options.enforce_eager = true;
  options.max_model_len = context;
  const Checkpoint checkpoint = OpenCheckpoint(options);
  const Ranks ranks = OpenRanks(options);
  options.device_ids = RankGpus(options);
  while (options.pipeline_parallel_size > 1 && !options.offload.IsOn()) {
    EngineOptions shorter = options;
    --shorter.pipeline_parallel_size;
    shorter.device_ids.resize(shorter.RankCount());
    shorter.layer_partition.reset();
    if (!PlanMemory(shorter, checkpoint, std::span(ranks.hardware).first(shorter.RankCount())).Fits()) break;
    options = std::move(shorter);
  }
  return options;
}

std::vector<LayerDifference> CompareWithCpu(const EngineOptions& options, const Request& request,
                                            std::optional<int> layers) {
  const Checkpoint checkpoint = OpenCheckpoint(options);
  const std::vector<LayerKind>& kinds = checkpoint.config().layers;
  const auto sparse = std::ranges::find(kinds, FfnKind::kMoe, &LayerKind::ffn);
  const int usual = sparse == kinds.end() ? 2 : static_cast<int>(sparse - kinds.begin()) + 1;
  const int count = std::min(layers.value_or(usual), checkpoint.config().LayerCount());
  LogInfo("Comparing {} layers with the CPU", count);

  const std::vector<int> ranks = RankGpus(options);
  const std::set distinct(ranks.begin(), ranks.end());
  const std::vector gpus(distinct.begin(), distinct.end());
  std::vector<std::unique_ptr<Device>> owned;
  std::vector<Device*> devices;
  for (const int gpu : gpus) {
    owned.push_back(OpenDevice({.kind = DeviceKind::kCuda, .gpu = gpu, .cuda_capability = options.CapabilityOf(gpu)}));
    devices.push_back(owned.back().get());
  }
  auto differences = CompareLayers(
      checkpoint, {{0, count}, request.prompt, options.kv_cache_dtype, options.bf16_activations}, devices);
  for (LayerDifference& difference : differences) difference.device = gpus[difference.device];
  return differences;
}

}  // namespace

Verdict Accept(Engine& reference, const Request& request, const Answer& expected, const Answer& actual,
               std::optional<double> tolerance) {
  const bool ended_well = expected.error.empty() && actual.error.empty();
  if (ended_well && actual.tokens == expected.tokens && actual.logprobs == expected.logprobs) return {.agrees = true};
  const auto tokens = std::ranges::mismatch(actual.tokens, expected.tokens).in1 - actual.tokens.begin();
  const auto logprobs = std::ranges::mismatch(actual.logprobs, expected.logprobs).in1 - actual.logprobs.begin();
  Verdict verdict{.first_difference = static_cast<int>(std::min(tokens, logprobs))};
  if (!ended_well || !tolerance) return verdict;

  Request scoring{.prompt = request.prompt, .max_tokens = 0, .prompt_logprobs = 0};
  scoring.prompt.insert(scoring.prompt.end(), actual.tokens.begin(), actual.tokens.end());
  const TimedAnswer scored = Start(reference, scoring).get();
  if (!scored.error.empty()) return verdict;
  const auto scores = std::span(scored.logprobs).last(actual.logprobs.size());
  double error = 0;
  for (size_t i = 0; i < scores.size(); ++i) error += std::abs(scores[i] - actual.logprobs[i]);
  verdict.mean_error = error / static_cast<double>(scores.size());
  verdict.agrees = verdict.mean_error <= tolerance;
  return verdict;
}

Verification Verify(const EngineOptions& given, const std::vector<Request>& requests, std::optional<int> layers) {
  int context = 0;
  for (const Request& request : requests) {
    context = std::max(context, static_cast<int>(request.prompt.size()) + request.max_tokens.value());
  }
  if (given.max_model_len.value_or(context) < context) {
    throw Error("To pass index_topk, verify needs a --max-model-len of {}, but it is {}", context,
                *given.max_model_len);
  }

  Verification result;
  LogInfo("Running the given set-up");
  const bool on_gpu = RunGiven(given, requests, result);

  if (on_gpu && layers != 0) result.layers = CompareWithCpu(given, requests.back(), layers);

  LogInfo("Running the plainest set-up that fits");
  const EngineOptions plainest = Plainest(result.given.options, context);
  Engine reference(plainest);
  result.plainest = RunInTurn(reference, plainest, requests);
  for (Comparison& comparison : result.comparisons) {
    // A GPU's large steps, and NCCL's sums, round in a way that depends on the other rows.
    const bool may_round = on_gpu && (comparison.together || given.disable_custom_all_reduce);
    comparison.verdict = Accept(reference, requests[comparison.request], result.plainest.answers[comparison.request],
                                comparison.answer, may_round ? std::optional(kTolerance) : std::nullopt);
  }
  return result;
}

}  // namespace winnow
