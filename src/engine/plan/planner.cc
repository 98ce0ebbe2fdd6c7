#include "engine/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/units.h"
#include "device/cpu/host.h"
#include "engine/executor/graph_sizes.h"
#include "engine/executor/page_swapper.h"
#include "engine/executor/ranks.h"
#include "engine/executor/worker.h"
#include "engine/plan/partition.h"
#include "model/bytes_read.h"

namespace winnow {
namespace {

// A GPU rounds each of a worker's few allocations up to 2 MiB.
constexpr size_t kRoundingBytes = size_t{10} << 20;
// Enough rows at once for the head's GEMM to be efficient.
constexpr int kScoredRows = 128;
// Stages are timed at this context. It is also the one that remedies are sought for, if none was asked for.
constexpr int kTypicalContext = 8192;
// Snapshots take one part in so many of the memory for cached prefixes. Two of GLM-5.3-Flash then go with about 40,000
// tokens of pages.
constexpr size_t kSnapshotParts = 3;
constexpr size_t kMostSnapshots = 1024;  // By default.

void RequireCount(const char* flag, std::optional<int> value, int least) {
  if (value && (*value < least || *value > Capacity::kMaxSize)) {
    throw Error("{} must be from {} to {}, but is {}.", flag, least, Capacity::kMaxSize, *value);
  }
}

// Everything but the pages.
Capacity ChooseCapacity(const Setup& setup, const Checkpoint& checkpoint, int context) {
  const EngineOptions& options = setup.options;
  const RankDevice& smallest = *std::ranges::min_element(
      setup.rank_devices, {}, [](const RankDevice& rank_device) { return rank_device.memory.total; });
  EngineOptions::Batch defaults = DefaultBatch(*smallest.device, smallest.memory.total, options.offload.IsOn());
  const bool is_recurrent = checkpoint.config().IsRecurrent();
  if (is_recurrent) {
    defaults.max_num_seqs =
        options.offload.IsOn() ? EngineOptions::kRecurrentOffloadSeqs : EngineOptions::kRecurrentSeqs;
  }
  Capacity capacity;
  capacity.offloads = options.offload.IsOn();
  capacity.context = context;
  capacity.stages = setup.Stages();
  capacity.shard.ranks = options.tensor_parallel_size;
  capacity.shard.context_ranks = options.decode_context_parallel_size;
  capacity.cache_format = Stage(checkpoint, {.cache_format = options.kv_cache_dtype}).cache_format;
  capacity.bf16_activations = options.bf16_activations;
  if (smallest.device->IsGpu()) capacity.exact_rows = kMaxExactRows;
  capacity.graphs = options.Graphs(smallest.device->IsGpu());
  capacity.prefix_caching = options.enable_prefix_caching;
  if (is_recurrent && capacity.prefix_caching) {
    capacity.snapshots = options.num_state_snapshots.value_or(EngineOptions::kSnapshots);
  }
  capacity.swaps = capacity.prefix_caching && options.kv_offloading_bytes > 0;
  capacity.drafts = options.num_speculative_tokens;
  capacity.draft_method = options.speculation.method;
  capacity.lookup = options.speculation.lookup;
  capacity.chain = 1 + capacity.drafts;
  capacity.top_logprobs = std::min(options.max_logprobs, checkpoint.config().vocabulary);

  // Every running sequence must be able to decode in every step.
  const int64_t wanted_rows = int64_t{options.max_num_seqs.value_or(1)} * capacity.chain;
  capacity.rows = options.max_num_batched_tokens.value_or(
      static_cast<int>(std::clamp<int64_t>(wanted_rows, defaults.max_num_batched_tokens, Capacity::kMaxSize)));
  if (capacity.rows < capacity.chain) {
    throw Error("--max-num-batched-tokens is {}, but a token and its {} drafts need {}.", capacity.rows,
                capacity.drafts, capacity.chain);
  }
  capacity.slots = std::min(options.max_num_seqs.value_or(defaults.max_num_seqs), capacity.rows / capacity.chain);
  capacity.scored_rows = std::min(capacity.rows, kScoredRows);
  return capacity;
}

size_t DriverBytes(const RankDevice& rank_device, const Shard& shard) {
  if (!rank_device.device->IsGpu()) return 0;
  return rank_device.memory.driver + kRoundingBytes +
         CommunicatorBytes(*rank_device.device, shard.ranks, shard.context_ranks, rank_device.shared);
}

size_t UtilizedBytes(const EngineOptions& options, const RankDevice& rank_device) {
  return static_cast<size_t>(options.gpu_memory_utilization * static_cast<double>(rank_device.memory.total));
}

size_t Budget(const EngineOptions& options, const RankDevice& rank_device) {
  const size_t available = rank_device.memory.free + rank_device.memory.driver;
  if (!rank_device.device->IsGpu() || options.SetsCacheSize()) return available;
  return std::min(available, UtilizedBytes(options, rank_device));
}

// More could never be used.
size_t UsablePages(const Capacity& capacity) {
  return std::min<size_t>(static_cast<size_t>(capacity.ContextPages()) * capacity.slots, Capacity::kMaxSize);
}

size_t PagesIn(size_t bytes, size_t page) { return page > 0 ? bytes / page : std::numeric_limits<size_t>::max(); }

// The most pages that the options allow a rank whose pages are so large.
size_t AllowedPages(const EngineOptions& options, size_t page) {
  if (const auto blocks = options.num_gpu_blocks_override) {
    return CeilDiv<size_t>(static_cast<size_t>(*blocks) * options.block_size, kPageTokens);
  }
  return PagesIn(options.kv_cache_memory_bytes.value_or(std::numeric_limits<size_t>::max()), page);
}

// The ranks have no cache yet. Unless the options set its size, it takes what is left, or else what the context needs.
int ChoosePages(const Setup& setup, const MemoryPlan& plan) {
  const EngineOptions& options = setup.options;
  size_t pages = UsablePages(plan.capacity);
  for (const RankPlan& rank : plan.ranks) {
    pages = std::min(pages, AllowedPages(options, rank.page));
    if (pages == 0) throw Error("--kv-cache-memory-bytes must be at least one page, {} bytes.", rank.page);
  }
  if (options.SetsCacheSize()) return static_cast<int>(pages);

  const auto needed = static_cast<size_t>(plan.capacity.ContextPages());
  for (const RankPlan& rank : plan.ranks) {
    pages = std::min(pages, std::max(PagesIn(rank.Spare(), rank.page), needed));
  }
  if (!setup.rank_devices.front().device->IsGpu()) {
    const size_t modest = PagesIn(EngineOptions::kCpuCacheBytes, plan.TokenBytes() * plan.capacity.PageTokens());
    pages = std::min(pages, std::max(modest, options.max_model_len ? needed : 1));
  }
  return static_cast<int>(pages);
}

// The ranks have no cache yet. This is their share of what the context leaves of it.
int MoreSnapshots(const MemoryPlan& plan) {
  size_t more = kMostSnapshots - plan.capacity.snapshots;
  for (const RankPlan& rank : plan.ranks) {
    const size_t spare = rank.Spare() - std::min(rank.Spare(), rank.page * plan.capacity.ContextPages());
    more = std::min(more, PagesIn(spare / kSnapshotParts, rank.snapshot));
  }
  return static_cast<int>(more);
}

// Ranks that hold the same cache share their host pages.
void PlanHostCache(size_t bytes, MemoryPlan& plan) {
  const auto own_page = [](const RankPlan& rank) { return rank.shard.rank < rank.cache_shards ? rank.page : 0; };
  const auto count = [](size_t most) { return static_cast<int>(std::min<size_t>(most, Capacity::kMaxSize)); };
  size_t page = 0;
  for (const RankPlan& rank : plan.ranks) page += own_page(rank);
  const size_t snapshot = plan.SnapshotBytes();
  if (bytes < 2 * (page + snapshot)) {
    throw Error("--kv-offloading-size must be at least two pages{}, {}.", snapshot > 0 ? " and two snapshots" : "",
                Bytes(2 * (page + snapshot)));
  }
  Capacity& capacity = plan.capacity;
  if (snapshot > 0) capacity.host_snapshots = count(2 + (bytes - 2 * (page + snapshot)) / kSnapshotParts / snapshot);
  capacity.host_pages = count(PagesIn(bytes - snapshot * capacity.host_snapshots, page));
  for (RankPlan& rank : plan.ranks) {
    rank.host_cache = own_page(rank) * capacity.host_pages;
    rank.host_snapshots = rank.snapshot * capacity.host_snapshots;
  }
}

std::optional<std::string> FindHostShortfall(const Setup& setup, std::span<const RankPlan> ranks) {
  for (auto first = setup.rank_devices.begin(); first != setup.rank_devices.end();) {
    const auto count = std::ranges::count(setup.rank_devices, first->host, &RankDevice::host);
    if (auto shortfall = FindHostShortfall(ranks.first(count), first->host_memory)) return shortfall;
    first += count;
    ranks = ranks.subspan(count);
  }
  return std::nullopt;
}

std::optional<std::string> FindShortfall(const MemoryPlan& plan) {
  const auto excess = [](const RankPlan& rank) { return static_cast<int64_t>(rank.Total() - rank.budget); };
  const auto worst = std::ranges::max_element(plan.ranks, {}, excess);
  if (excess(*worst) > 0) {
    const std::string who = plan.ranks.size() > 1 ? fmt::format("rank {}", worst - plan.ranks.begin()) : "it";
    const std::string experts =
        worst->expert_cache > 0 ? fmt::format(", the expert cache {}", Bytes(worst->expert_cache)) : "";
    return fmt::format("{} needs {}, which is {} over its budget of {}; weights take {}{}, and a cache of {} tokens {}",
                       who, Bytes(worst->Total()), Bytes(excess(*worst)), Bytes(worst->budget), Bytes(worst->weights),
                       experts, plan.CacheTokens(), Bytes(worst->cache));
  }
  if (plan.CacheTokens() < plan.capacity.context) {
    return fmt::format("--max-model-len is {}, but the cache holds only {} tokens", plan.capacity.context,
                       plan.CacheTokens());
  }
  return std::nullopt;
}

// One sequence's step, whose rows choose their experts independently.
StepShape TypicalStep(const ModelConfig& config, int depth) {
  const double unchosen = 1 - static_cast<double>(config.experts_per_token) / std::max(config.experts, 1);
  return {.rows = 1 + depth,
          .context = std::min(kTypicalContext, config.max_positions),
          .distinct_experts = config.experts * (1 - std::pow(unchosen, 1 + depth)),
          .drafts = depth};
}

}  // namespace

std::vector<RankDevice> SeatRanks(std::span<const DeviceSpec* const> devices) {
  std::vector<RankDevice> rank_devices;
  const size_t host_memory = cpu::HostMemory().free;
  for (const DeviceSpec* device : devices) {
    const DeviceMemory whole = device->Memory();
    const size_t ranks = std::ranges::count(devices, device);
    rank_devices.push_back({device,
                            {.total = whole.total / ranks, .free = whole.free / ranks, .driver = whole.driver / ranks},
                            ShareDevices(devices),
                            /*host=*/0,
                            host_memory,
                            device->IsGpu() ? CountGpus() : 0});
  }
  return rank_devices;
}

EngineOptions::Batch DefaultBatch(const DeviceSpec& device, size_t total_bytes, bool offloads) {
  if (!device.IsGpu()) return EngineOptions::kCpuBatch;
  // As in vLLM, an A100 counts as small: its memory is large, but large batches slow it down.
  const bool large = total_bytes >= EngineOptions::kLargeGpuBytes && device.Name().find("A100") == std::string::npos;
  if (offloads) return large ? EngineOptions::kLargeOffloadBatch : EngineOptions::kOffloadBatch;
  return large ? EngineOptions::kLargeGpuBatch : EngineOptions::kGpuBatch;
}

void ValidateOptions(const EngineOptions& options) {
  RequireCount("--max-model-len", options.max_model_len, 2);
  RequireCount("--max-num-seqs", options.max_num_seqs, 1);
  RequireCount("--max-num-batched-tokens", options.max_num_batched_tokens, 1);
  RequireCount("--num-gpu-blocks-override", options.num_gpu_blocks_override, 1);
  RequireCount("--num-state-snapshots", options.num_state_snapshots, EngineOptions::kLeastSnapshots);
  RequireCount("--block-size", options.block_size, 1);
  RequireCount("--max-logprobs", options.max_logprobs, 0);
  RequireCount("num_speculative_tokens", options.num_speculative_tokens, 0);
  const auto rates = std::ssize(options.speculation.synthetic_rates);
  WINNOW_CHECK(rates == 0 || rates == options.num_speculative_tokens);
  const bool is_share = options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1;
  if (!is_share) {
    throw Error("--gpu-memory-utilization must be above 0 and at most 1, but is {}.", options.gpu_memory_utilization);
  }
}

MemoryPlan Planner::Plan(const Setup& setup) {
  const OffloadOptions& offload = setup.options.offload;
  const bool on_gpu = setup.rank_devices.front().device->IsGpu();
  const bool can_offload = on_gpu && checkpoint_.config().experts > 0;
  if (offload.IsOn() && can_offload && (!offload.automatic || !offload.layers.empty())) {
    MemoryPlan plan = PlanLongest(setup);
    if (std::ranges::max(plan.ranks, {}, &RankPlan::offloaded_layers).offloaded_layers > 0) return plan;
  }

  Setup resident = setup;
  resident.options.offload = {};
  MemoryPlan plan = PlanLongest(resident);
  if (offload.automatic && can_offload) {
    const int least =
        std::min(setup.options.max_model_len.value_or(kTypicalContext), checkpoint_.config().max_positions);
    const bool fits = plan.Fits() && (plan.capacity.context >= least || setup.options.SetsCacheSize());
    return fits || !offload.layers.empty() ? plan : PlanLongest(setup);
  }
  if (offload.IsOn()) {
    plan.warnings.push_back(fmt::format("--cpu-offload-gb has no effect, since {}",
                                        !on_gpu       ? "the CPU holds all weights in host memory"
                                        : can_offload ? "one layer's routed experts take more than that"
                                                      : "only routed experts are offloaded, and this model has none"));
  } else if (offload.cache_bytes) {
    plan.warnings.emplace_back("--expert-cache-gb has no effect without --cpu-offload-gb");
  }
  return plan;
}

// With the context that was asked for, or else the longest that fits.
MemoryPlan Planner::PlanLongest(const Setup& setup) {
  const int positions = checkpoint_.config().max_positions;
  const std::optional<int> asked = setup.options.max_model_len;
  if (asked > positions) throw Error("--max-model-len is {}, but the model has only {} positions.", *asked, positions);
  if (setup.Stages() > layers_) {
    throw Error("--pipeline-parallel-size is {}, but the model has only {} layers.", setup.Stages(), layers_);
  }
  const int longest = asked.value_or(std::min(positions, Capacity::kMaxSize));
  const OffloadOptions& offload = setup.options.offload;
  const auto suits = [&](const MemoryPlan& plan) {
    // Without offloaded experts, the context has no bearing on host memory.
    return offload.IsOn() ? plan.Fits() && LeavesRoomForExperts(offload, plan) : !FindShortfall(plan);
  };
  MemoryPlan plan = PlanContext(setup, longest);
  if (asked || (setup.options.SetsCacheSize() ? plan.Fits() : suits(plan))) return plan;

  if (setup.options.SetsCacheSize()) {
    plan = PlanContext(setup, static_cast<int>(std::min<int64_t>(plan.CacheTokens(), longest)));
  } else {
    // A shorter context also shrinks the workspace, so the longest that fits has to be searched for.
    const int page = plan.capacity.PageTokens();
    const auto fits = [&](int pages) { return suits(PlanContext(setup, pages * page)); };
    const int context = fits(1) ? Bisect(1, CeilDiv(longest, page), fits) * page : std::min(kTypicalContext, longest);
    plan = PlanContext(setup, context);
  }
  if (plan.Fits() && offload.IsOn() && !setup.options.SetsCacheSize()) {
    plan.warnings.push_back(
        fmt::format("To leave memory for experts, the context is limited to {} tokens of the "
                    "model's {}. --max-model-len changes that",
                    plan.capacity.context, positions));
  } else if (plan.Fits()) {
    plan.warnings.push_back(
        fmt::format("The context is limited to the {} tokens that the cache holds, of the model's {}",
                    plan.capacity.context, positions));
  }
  return plan;
}

MemoryPlan Planner::PlanContext(const Setup& setup, int context) {
  const Capacity capacity = ChooseCapacity(setup, checkpoint_, context);
  const OffloadOptions& offload = setup.options.offload;
  MemoryPlan plan = PlanStages(setup, capacity, Split(setup, capacity, offload));
  if (!offload.automatic || setup.Stages() == 1) return plan;
  // That split is for stages that offload all that they may. If most experts fit, the usual one offloads fewer.
  MemoryPlan usual = PlanStages(setup, capacity, Split(setup, capacity, {}));
  return usual.Fits() && (!plan.Fits() || OffloadedBytes(usual.ranks) < OffloadedBytes(plan.ranks)) ? usual : plan;
}

MemoryPlan Planner::PlanStages(const Setup& setup, const Capacity& capacity, const std::vector<LayerRange>& stages) {
  const EngineOptions& options = setup.options;
  MemoryPlan plan{.capacity = capacity};
  MeasureRanks(setup, stages, plan);
  if (capacity.snapshots == 0 && options.num_state_snapshots) {
    plan.warnings.emplace_back("--num-state-snapshots has no effect without recurrent layers and prefix caching");
  }
  const bool fills_gpus = setup.rank_devices.front().device->IsGpu() && !options.SetsCacheSize() && !capacity.offloads;
  if (capacity.snapshots > 0 && !options.num_state_snapshots && fills_gpus) {
    plan.capacity.snapshots += MoreSnapshots(plan);
    MeasureRanks(setup, stages, plan);
  }
  if (capacity.swaps) {
    PlanHostCache(options.kv_offloading_bytes, plan);
  } else if (options.kv_offloading_bytes > 0) {
    plan.warnings.emplace_back("--kv-offloading-size has no effect without prefix caching");
  }
  if (options.offload.IsOn()) Offload(setup, plan);
  plan.capacity.pages = ChoosePages(setup, plan);
  for (RankPlan& rank : plan.ranks) rank.cache = rank.page * plan.capacity.pages;

  plan.shortfall = FindShortfall(plan);
  if (!plan.shortfall) plan.shortfall = FindHostShortfall(setup, plan.ranks);
  if (plan.capacity.slots < options.max_num_seqs) {
    plan.warnings.push_back(fmt::format(
        "At most {} requests will run at once, since each needs {} of the {} rows of --max-num-batched-tokens",
        plan.capacity.slots, plan.capacity.chain, plan.capacity.rows));
  }
  return plan;
}

void Planner::MeasureRanks(const Setup& setup, const std::vector<LayerRange>& stages, MemoryPlan& plan) {
  plan.ranks.clear();
  for (int i = 0; i < std::ssize(setup.rank_devices); ++i) {
    Capacity rank = plan.capacity;
    rank.layers = stages[i / rank.shard.ranks];
    rank.shard.rank = i % rank.shard.ranks;
    plan.ranks.push_back(Measure(rank, setup.rank_devices[i]));
    plan.ranks.back().budget = Budget(setup.options, setup.rank_devices[i]);
  }
}

// The ranks have their budgets, and no KV cache yet.
void Planner::Offload(const Setup& setup, MemoryPlan& plan) {
  const OffloadOptions& options = setup.options.offload;
  const int pages = setup.options.SetsCacheSize() ? ChoosePages(setup, plan) : plan.capacity.ContextPages();
  const std::vector<RankPlan> resident = plan.ranks;
  for (const double share : kExpertCacheShares) {
    for (size_t i = 0; i < resident.size(); ++i) {
      OffloadGoal goal{.kv_cache = resident[i].page * pages,
                       .cache_share = share,
                       .ceiling = UtilizedBytes(setup.options, setup.rank_devices[i])};
      if (!options.layers.empty()) goal.layers = options.layers.at(i);
      const RankExperts experts = ExpertsOf(resident[i].Complete(plan.capacity), *setup.rank_devices[i].device);
      plan.ranks[i] = PlanOffload(options, resident[i], experts, goal);
    }
    if (!options.automatic || !FindHostShortfall(setup, plan.ranks)) return;
  }
}

RankExperts Planner::ExpertsOf(const Capacity& capacity, const DeviceSpec& device) {
  ModelOptions model = capacity.ForModel();
  const std::vector<ExpertShapes>& layers = Weights(model, device).experts;
  model.drafts = false;
  return {device,
          {layers, capacity.rows, checkpoint_.config().experts_per_token},
          layers.size() > Weights(model, device).experts.size()};
}

// Stages are compared as on the first rank's device, and with their layers' weights added up. That overstates them
// slightly, by the tables that a stage holds only once.
std::vector<LayerRange> Planner::Split(const Setup& setup, Capacity capacity, const OffloadOptions& offload) {
  const EngineOptions& options = setup.options;
  const int stages = setup.Stages();
  if (options.layer_partition) return ParsePartition(*options.layer_partition, layers_, stages);
  if (stages == 1) return {{0, layers_}};

  struct Candidate {
    RankPlan memory;
    double time = 0;
  };
  const DeviceSpec& device = *setup.rank_devices.front().device;
  // Balance matters most under load, where an adaptive depth falls to nothing.
  const std::vector<LayerCost>& layers = LayerCosts(
      capacity, options.speculation.adaptive || !capacity.Drafting().mtp_layer ? 0 : capacity.drafts, device);
  std::vector<std::optional<Candidate>> candidates(static_cast<size_t>(layers_) * layers_);
  const auto costs = [&](int stage, LayerRange range) -> StageCost {
    std::optional<Candidate>& candidate = candidates[range.begin * layers_ + range.end - 1];
    if (!candidate) {
      capacity.layers = range;
      candidate = {MeasureBuffers(capacity, device)};
      RankExperts experts{device, {{}, capacity.rows, checkpoint_.config().experts_per_token}};
      for (const LayerCost& layer : std::span(layers).first(range.end).subspan(range.begin)) {
        candidate->memory.weights += layer.weights;
        candidate->time += layer.time;
        if (offload.IsOn()) std::ranges::copy(layer.experts, std::back_inserter(experts.all.layers));
      }
      candidate->memory = Offloading(candidate->memory, experts, MostOffloadedLayers(offload, experts.all.layers));
    }
    const size_t page = candidate->memory.page;
    const auto group =
        std::span(setup.rank_devices).subspan(static_cast<size_t>(stage) * capacity.shard.ranks, capacity.shard.ranks);
    const RankDevice& tightest = *std::ranges::min_element(
        group, {}, [&](const RankDevice& rank_device) { return Budget(options, rank_device); });
    const size_t taken = candidate->memory.Total() + DriverBytes(tightest, capacity.shard);
    const size_t budget = Budget(options, tightest);
    if (taken > budget) return {-static_cast<double>(taken - budget), candidate->time};
    const size_t room =
        std::min({PagesIn(budget - taken, page), AllowedPages(options, page), size_t{Capacity::kMaxSize}});
    return {static_cast<double>(room), candidate->time};
  };
  const auto usable = static_cast<double>(UsablePages(capacity));
  const double needed = options.SetsCacheSize() ? usable : capacity.ContextPages();
  return BalanceStages(layers_, stages, costs, {.needed = needed, .usable = usable});
}

RankPlan Planner::Measure(const Capacity& capacity, const RankDevice& rank_device) {
  const DeviceSpec& device = *rank_device.device;
  RankPlan rank = MeasureBuffers(capacity, device);
  rank.device = device.Name();
  rank.kernel_tier = device.KernelTier();
  rank.driver = DriverBytes(rank_device, capacity.shard);

  ModelOptions model = capacity.ForModel();
  const WeightMemory& weights = Weights(model, device);
  rank.weights = weights.bytes;
  for (const MatrixShape& shape : weights.matrices) {
    rank.matrix_kernels[device.MatrixKernel(shape)] += device.MatrixBytes(shape);
  }
  model.drafts = false;
  rank.draft_weights = weights.bytes - Weights(model, device).bytes;
  return rank;
}

RankPlan Planner::MeasureAlone(const OffloadOptions& options, const Capacity& capacity, const RankDevice& rank_device) {
  RankPlan rank = Measure(capacity, rank_device);
  rank.budget = rank_device.memory.free + rank_device.memory.driver;
  if (!capacity.offloads) return rank;
  return PlanOffload(options, rank, ExpertsOf(capacity, *rank_device.device), {});
}

RankPlan Planner::MeasureBuffers(const Capacity& capacity, const DeviceSpec& device) const {
  Stage stage(checkpoint_, capacity.ForModel());
  stage.offloads = capacity.offloads;  // For the graphs, as if all of its layers were.
  const BufferMemory buffers = PlanBuffers(stage, device);
  const size_t input =
      stage.first ? 0 : Arena::Measure([&](Arena& arena) { StageInput().Layout(arena, stage.config, stage.rows); });
  const size_t swapper =
      capacity.swaps ? PageSwapper::DeviceBytes(buffers.page) + PageSwapper::DeviceBytes(buffers.snapshot) : 0;
  return {.layers = stage.layers,
          .shard = stage.shard,
          .cache = buffers.page * capacity.pages,
          .states = buffers.states,
          .workspace =
              buffers.activations + buffers.workspace + input + Worker::DeviceBytes(capacity, stage.config) + swapper,
          .graphs = device.GraphBytes(GraphSizes(capacity, stage.last).EstimateKernels(capacity, stage)),
          .page = buffers.page,
          .snapshot = buffers.snapshot,
          .cache_shards = buffers.cache_shards};
}

const WeightMemory& Planner::Weights(const ModelOptions& options, const DeviceSpec& device) {
  const Stage stage(checkpoint_, options);
  const std::tuple key(&device, stage.layers.begin, stage.layers.end, stage.shard.rank, stage.drafts);
  auto known = weights_.find(key);
  if (known == weights_.end()) known = weights_.emplace(key, PlanWeights(checkpoint_, stage, device)).first;
  return known->second;
}

// Decoding is bound by memory bandwidth, so the bytes that a step reads stand for its time.
const std::vector<Planner::LayerCost>& Planner::LayerCosts(Capacity capacity, int depth, const DeviceSpec& device) {
  std::vector<LayerCost>& costs = layer_costs_[{capacity.Drafting().mtp_layer, depth}];
  for (auto layer = static_cast<int>(costs.size()); layer < layers_; ++layer) {
    capacity.layers = {layer, layer + 1};
    ModelOptions model = capacity.ForModel();
    model.cache_format = {};  // So that one table serves every plan.
    const size_t read = FloorBytes(checkpoint_, model, TypicalStep(checkpoint_.config(), depth));
    const WeightMemory& weights = Weights(model, device);
    costs.push_back({.weights = weights.bytes, .time = static_cast<double>(read), .experts = weights.experts});
  }
  return costs;
}

}  // namespace winnow
