#include "engine/diagnostics/step_benchmark.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "checkpoint/checkpoint.h"
#include "engine/executor/worker.h"
#include "engine/plan/memory_plan.h"
#include "engine/plan/planner.h"
#include "engine/scheduler/page_pool.h"
#include "engine/validation.h"
#include "model/bytes_read.h"

namespace winnow {
namespace {

struct Schedule {
  int warm_up;
  int steps;  // In each repeat.
};
constexpr Schedule kDecodeSchedule{.warm_up = 10, .steps = 50};
constexpr Schedule kPrefillSchedule{.warm_up = 1, .steps = 3};
constexpr int kRepeats = 3;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

void Validate(const EngineOptions& options, const TimedStep& step, const ModelConfig& config) {
  const auto require = [](const char* field, int value, int most) {
    if (value < 1 || value > most) throw FieldError(field, "--{} must be from 1 to {}, but is {}.", field, most, value);
  };
  ValidateOptions(options);
  require("context", step.context, std::min(config.max_positions, Capacity::kMaxSize));
  require("rows", step.rows, Capacity::kMaxSize);
  require("steps", step.steps.value_or(1), Capacity::kMaxSize);
  const int chain = std::max(step.rows, 1 + options.num_speculative_tokens);
  require("batch", step.batch, Capacity::kMaxSize / std::max(chain, CeilDiv(step.context + 2 * chain, kPageTokens)));
  ValidateSampling(step.sampling);
  if (options.speculation.lookup.max > 0) {
    throw Error("--speculative-config asks for lookup drafts, which run nothing on the device. Time them with --rows.");
  }
  if (step.rows != 1 && step.prefill) throw FieldError("rows", "--rows does not apply to --prefill.");
  if (step.rows != 1 && options.num_speculative_tokens > 0 && step.rows != 1 + options.num_speculative_tokens) {
    throw FieldError("rows", "--rows is {}, but a round of {} drafts has {} rows.", step.rows,
                     options.num_speculative_tokens, 1 + options.num_speculative_tokens);
  }
}

// Far enough that no row of a round is dead, even if every draft is accepted.
int Limit(const TimedStep& step, const Capacity& capacity) {
  return step.context + capacity.chain + capacity.drafts + 1;
}

Capacity CapacityFor(const EngineOptions& options, const TimedStep& step, const ModelConfig& config,
                     const Device& device) {
  Capacity capacity;
  capacity.offloads = options.offload.IsOn() && device.IsGpu();
  capacity.slots = step.batch;
  capacity.shard.ranks = options.tensor_parallel_size;
  capacity.shard.context_ranks = options.decode_context_parallel_size;
  if (device.IsGpu()) capacity.exact_rows = kMaxExactRows;
  capacity.graphs = options.Graphs(device.IsGpu());
  capacity.cache_format = options.kv_cache_dtype;
  capacity.bf16_activations = options.bf16_activations;
  capacity.drafts = options.num_speculative_tokens;
  capacity.draft_method = options.speculation.method;
  capacity.chain = std::max(step.rows, 1 + capacity.drafts);
  capacity.rows = capacity.Samples();
  if (step.prefill) {
    capacity.shard.rank = capacity.shard.ranks - 1;  // Its share of the rows has the most keys.
    const int chunk = options.max_num_batched_tokens.value_or(
        DefaultBatch(device, device.Memory().total, capacity.offloads).max_num_batched_tokens);
    capacity.rows = static_cast<int>(std::min<int64_t>(chunk, int64_t{step.batch} * step.context));
  }
  capacity.context = std::max(Limit(step, capacity),
                              options.max_model_len.value_or(std::min(config.max_positions, Capacity::kMaxSize)));
  capacity.pages = step.batch * capacity.PagesFor(Limit(step, capacity));
  if (step.layers) capacity.layers = LayerRange{step.layers->first, step.layers->second};
  return capacity;
}

// Stands in for the scheduler, the previous stage and the stage's other ranks, and times the worker.
class Bench {
 public:
  Bench(Device& device, const Checkpoint& checkpoint, const Capacity& capacity, const TimedStep& timed)
      : device_(device),
        config_(checkpoint.config()),
        capacity_(capacity),
        timed_(timed),
        input_memory_(Arena::Build(device, [this](Arena& arena) { input_.Layout(arena, config_, capacity_.rows); })),
        loopback_(capacity.shard.ranks > 1
                      ? ConnectLoopback(device, capacity.shard.ranks, capacity.shard.rank, capacity.shard.context_ranks)
                      : nullptr),
        worker_(device, checkpoint, capacity, {.hidden = input_.hidden, .selection = input_.selection}, {},
                loopback_.get()) {
    worker_.model().RandomizeCaches(random_());
    PagePool pool(capacity.pages);
    SlotChanges changes;
    for (int slot = 0; slot < capacity.slots; ++slot) {
      changes.grants.push_back({.slot = slot, .pages = pool.Take(capacity.pages / capacity.slots)});
    }
    worker_.Apply(changes);
  }

  // Runs the timed step `count` times, and returns the milliseconds of each. A prefill's are those of all its chunks.
  std::vector<double> Run(int count) {
    struct Interval {
      int run;
      std::unique_ptr<Event> start, end;
    };
    std::vector<Interval> intervals;
    std::optional<Step> in_flight;
    for (int run = 0; run < count; ++run) {
      Rewind();
      for (Step& step : MakeSteps()) {
        FeedStage(step);
        const Interval& interval = intervals.emplace_back(Interval{run, device_.CreateEvent(), device_.CreateEvent()});
        interval.start->Record();
        worker_.Launch(step);
        interval.end->Record();
        if (in_flight) worker_.Finish(*in_flight);
        in_flight = std::move(step);
      }
    }
    if (in_flight) worker_.Finish(*in_flight);
    device_.Synchronize();

    std::vector<double> milliseconds(count);
    for (const Interval& interval : intervals)
      milliseconds[interval.run] += interval.end->MillisecondsSince(*interval.start);
    return milliseconds;
  }

  // In the step that ran last.
  double DistinctExperts() { return worker_.model().DistinctExperts(StepSize::Of(MakeSteps().back()).rows); }
  std::optional<int> KernelCount() { return worker_.KernelCount(MakeSteps().back()); }

 private:
  std::vector<int32_t> RandomTokens(int count) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random_() % config_.vocabulary);
    return tokens;
  }

  // Puts every sequence back at the same context, with new tokens.
  void Rewind() {
    SequenceState state{.position = timed_.context - (timed_.prefill ? 1 : 0),
                        .limit = Limit(timed_, capacity_),
                        .sampling = timed_.sampling};
    SlotChanges changes;
    for (int slot = 0; slot < capacity_.slots; ++slot) {
      state.sampling.key = random_();
      changes.admissions.push_back({.slot = slot, .state = state, .chain = RandomTokens(capacity_.chain)});
    }
    worker_.Apply(changes);
  }

  std::vector<Step> MakeSteps() { return timed_.prefill ? MakePrefill() : std::vector{MakeDecode()}; }

  Step MakeDecode() const {
    Step step{.position_bound = Limit(timed_, capacity_), .draft_plan = {.depth = capacity_.drafts}};
    for (int slot = 0; slot < capacity_.slots; ++slot) {
      step.entries.push_back({.slot = slot, .rows = capacity_.chain, .samples = capacity_.chain});
    }
    return step;
  }

  std::vector<Step> MakePrefill() {
    std::vector<Step> steps;
    int budget = 0;
    for (int slot = 0; slot < capacity_.slots; ++slot) {
      for (int position = 0; position < timed_.context;) {
        if (budget == 0) {
          steps.push_back({.draft_plan = {.depth = capacity_.drafts}});
          budget = capacity_.rows;
        }
        const int rows = std::min(timed_.context - position, budget);
        const int samples = position + rows == timed_.context ? 1 : 0;
        Step& step = steps.back();
        step.entries.push_back(
            {.slot = slot, .rows = rows, .samples = samples, .position = position, .tokens = RandomTokens(rows + 1)});
        position += rows;
        budget -= rows;
        step.position_bound = std::max(step.position_bound, position + samples * capacity_.Lookahead());
      }
    }
    return steps;
  }

  void FeedStage(const Step& step) {
    if (worker_.model().IsFirstStage()) return;
    device_.benchmark_support().Randomize(
        input_.hidden, static_cast<size_t>(StepSize::Of(step).rows) * config_.ResidualWidth(), 1, random_());
    if (!worker_.model().NeedsSelection()) return;
    std::vector<int32_t> selection;
    for (const Entry& entry : step.entries) {
      const int first = entry.IsChain() ? timed_.context : entry.position;
      for (int row = 0; row < entry.rows; ++row) AppendSelection(first + row + 1, selection);
    }
    device_.Upload(input_.selection, selection.data(), selection.size() * sizeof(int32_t));
  }

  // One key from each of index_top_k equal stretches, or all the keys.
  void AppendSelection(int64_t keys, std::vector<int32_t>& selection) {
    const int64_t count = std::min<int64_t>(keys, config_.index_top_k);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t begin = i * keys / count;
      selection.push_back(static_cast<int32_t>(begin + random_() % ((i + 1) * keys / count - begin)));
    }
    selection.insert(selection.end(), config_.index_top_k - count, -1);
  }

  Device& device_;
  const ModelConfig& config_;
  Capacity capacity_;
  TimedStep timed_;
  std::mt19937_64 random_;
  StageInput input_;
  Arena input_memory_;
  std::unique_ptr<Communicator> loopback_;
  Worker worker_;
};

// Runs steps until the cache is as full as a server's, or has stopped filling.
void FillExpertCache(const ExpertOffload& offload, const RankPlan& plan, Bench& bench) {
  constexpr int kSteps = 10;
  for (int64_t before = -1, fetched = 0; fetched > before && static_cast<size_t>(fetched) < plan.expert_cache;) {
    bench.Run(kSteps);
    before = std::exchange(fetched, offload.Traffic().fetched);
  }
}

HostTiming TimeHost(ExpertOffload& offload, const ExpertTraffic& traffic, int steps) {
  const HostRates together = offload.MeasureBandwidth();
  const auto on_bus = static_cast<double>(traffic.fetched + traffic.streamed);
  return {.threads = offload.Threads(),
          .bytes = traffic.FromHost() / steps,
          .hit_rate = traffic.HitRate(),
          .bus_share = on_bus / static_cast<double>(std::max<int64_t>(traffic.FromHost(), 1)),
          .gb_per_s = (together.cpu + together.bus) / 1e9,
          .bus_gb_per_s = offload.MeasureBusAlone() / 1e9};
}

}  // namespace

StepTiming BenchmarkStep(const EngineOptions& options, const TimedStep& step) {
  const Checkpoint checkpoint = OpenCheckpoint(options);
  Validate(options, step, checkpoint.config());
  DeviceOptions chosen = options.device;
  chosen.cuda_capability = options.CapabilityOf(chosen.gpu);
  chosen.expert_threads = chosen.threads;
  const std::unique_ptr<Device> device = OpenDevice(chosen);
  Capacity capacity = CapacityFor(options, step, checkpoint.config(), *device);
  const RankDevice seat = SeatRanks(std::array<const DeviceSpec*, 1>{device.get()}).front();
  const RankPlan plan = Planner(checkpoint).MeasureAlone(options.offload, capacity, seat);
  capacity = plan.Complete(capacity);
  capacity.offloads = plan.offloaded_layers > 0;
  if (const auto shortfall = FindHostShortfall({&plan, 1}, seat.host_memory)) {
    throw Error("The step does not fit: {}. Use fewer --layers.", *shortfall);
  }
  if (plan.Total() > plan.budget) {
    throw Error(
        "The step does not fit on {}: it takes {}, of which weights take {} and the cache {}. Use fewer --layers, or a "
        "smaller --batch or --context.",
        device->Name(), Bytes(plan.Total()), Bytes(plan.weights), Bytes(plan.cache));
  }

  Schedule schedule = step.prefill ? kPrefillSchedule : kDecodeSchedule;
  if (step.steps) schedule = {.warm_up = std::min(schedule.warm_up, *step.steps), .steps = *step.steps};
  StepTiming timing{.device = device->Name(), .steps = schedule.steps};
  timing.read_gb_per_s = device->benchmark_support().MeasureReadBandwidth() / 1e9;
  Bench bench(*device, checkpoint, capacity, step);
  ExpertOffload* const offload = device->offload();
  if (offload != nullptr) {
    offload->Calibrate();
    if (!step.prefill) FillExpertCache(*offload, plan, bench);
  }
  for (int i = 0; i < schedule.warm_up; ++i) {
    bench.Run(1);
    timing.distinct_experts += bench.DistinctExperts();
  }
  timing.distinct_experts /= schedule.warm_up;

  const ExpertTraffic before = offload != nullptr ? offload->Traffic() : ExpertTraffic();
  for (int i = 0; i < kRepeats; ++i) timing.repeats_ms.push_back(Median(bench.Run(schedule.steps)));
  if (offload != nullptr) timing.host = TimeHost(*offload, offload->Traffic() - before, kRepeats * schedule.steps);
  timing.ms_per_step = Median(timing.repeats_ms);
  timing.spread_ms = std::ranges::max(timing.repeats_ms) - std::ranges::min(timing.repeats_ms);

  timing.floor_bytes = FloorBytes(checkpoint, capacity.ForModel(),
                                  {.sequences = step.batch,
                                   .rows = step.prefill ? step.context : capacity.chain,
                                   .context = step.prefill ? 0 : step.context,
                                   .distinct_experts = timing.distinct_experts,
                                   .drafts = capacity.drafts});
  if (const std::optional<int> kernels = bench.KernelCount()) {
    const auto [first, end] = step.layers.value_or(std::pair(0, checkpoint.config().LayerCount()));
    timing.kernels_per_layer = static_cast<double>(*kernels) / (end - first);
  }
  return timing;
}

}  // namespace winnow
