#include "engine/memory_plan.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "engine/worker.h"
#include "model/stage.h"

namespace winnow {
namespace {

// For what the driver allocates by itself: graphs, kernels' code and their local memory.
constexpr size_t kDriverReserve = size_t{512} << 20;
// Enough rows at once for the head's product to be efficient.
constexpr int kScoredRows = 128;

void RequireCount(const char* flag, std::optional<int> value, int least) {
  if (value && (*value < least || *value > Capacity::kMaxSize)) {
    throw Error("{} must be from {} to {}, but is {}.", flag, least, Capacity::kMaxSize, *value);
  }
}

// Everything but the pages.
Capacity ChooseCapacity(const EngineOptions& options, const ModelConfig& config, const Device& device) {
  const EngineOptions::Batch defaults = DefaultBatch(device);
  Capacity capacity;
  capacity.cache_format = options.kv_cache_dtype;
  capacity.drafts = options.num_speculative_tokens;
  capacity.chain = 1 + capacity.drafts;
  capacity.top_logprobs = std::min(options.max_logprobs, config.vocabulary);

  capacity.context = options.max_model_len.value_or(std::min(config.max_positions, Capacity::kMaxSize));
  if (capacity.context > config.max_positions) {
    throw Error("--max-model-len is {}, but the model has only {} positions.", capacity.context, config.max_positions);
  }

  // Every running sequence must be able to decode in every step.
  const int64_t wanted_rows = int64_t{options.max_num_seqs.value_or(1)} * capacity.chain;
  capacity.rows = options.max_num_batched_tokens.value_or(
      static_cast<int>(std::clamp<int64_t>(wanted_rows, defaults.max_num_batched_tokens, Capacity::kMaxSize)));
  if (capacity.rows < capacity.chain) {
    throw Error("--max-num-batched-tokens is {}, but a token and its {} drafts need {}.", capacity.rows,
                capacity.drafts, capacity.chain);
  }
  capacity.slots = std::min(options.max_num_seqs.value_or(defaults.max_num_seqs), capacity.rows / capacity.chain);
  if (capacity.slots < options.max_num_seqs.value_or(0)) {
    LogWarning("At most {} requests will run at once, since each needs {} of the {} rows of --max-num-batched-tokens",
               capacity.slots, capacity.chain, capacity.rows);
  }
  capacity.scored_rows = std::min(capacity.rows, kScoredRows);
  return capacity;
}

// The pages that the options ask for by number or by size, if they do.
std::optional<size_t> RequestedPages(const EngineOptions& options, size_t page_bytes) {
  if (options.num_gpu_blocks_override) return *options.num_gpu_blocks_override;
  if (options.kv_cache_memory_bytes) return *options.kv_cache_memory_bytes / page_bytes;
  return std::nullopt;
}

[[noreturn]] void FailToFit(const MemoryPlan& plan, size_t budget, size_t free, const Device& device) {
  const size_t needed = plan.weights + plan.scratch + plan.page;
  std::string remedy = "Lower --max-num-batched-tokens or --max-num-seqs.";
  if (needed <= free) {
    const double share = static_cast<double>(needed) / static_cast<double>(device.Memory().total);
    remedy = fmt::format("Raise --gpu-memory-utilization above {:.3f}.", share + 0.0005);
  } else if (plan.weights >= free) {
    remedy = fmt::format("It needs a device with more than {} free.", Bytes(needed));
  }
  throw Error("The model does not fit on {}: its weights take {} and a step {}, of {} available. {}", device.Name(),
              Bytes(plan.weights), Bytes(plan.scratch), Bytes(budget), remedy);
}

size_t ChoosePages(const EngineOptions& options, const MemoryPlan& plan, const Device& device) {
  const DeviceMemory memory = device.Memory();
  const std::optional<size_t> requested = RequestedPages(options, plan.page);
  const auto share = static_cast<size_t>(options.gpu_memory_utilization * static_cast<double>(memory.total));
  const size_t budget = device.IsGpu() && !requested ? std::min(share, memory.free) : memory.free;
  if (plan.weights + plan.scratch + plan.page > budget) FailToFit(plan, budget, memory.free, device);

  const size_t room = (budget - plan.weights - plan.scratch) / plan.page;
  const auto one_sequence = static_cast<size_t>(PagesFor(plan.capacity.context));
  const size_t usable = std::min<size_t>(one_sequence * plan.capacity.slots, Capacity::kMaxSize);
  if (requested) {
    if (*requested == 0) throw Error("--kv-cache-memory-bytes must be at least one page, {} bytes.", plan.page);
    if (std::min(*requested, usable) > room) {
      throw Error("A cache of {} pages does not fit on {}. There is room for {}, which is --kv-cache-memory-bytes {}.",
                  *requested, device.Name(), room, room * plan.page);
    }
    return std::min(*requested, usable);
  }
  if (device.IsGpu()) return std::min(room, usable);
  const size_t modest = std::max(EngineOptions::kCpuCacheBytes / plan.page, options.max_model_len ? one_sequence : 1);
  return std::min({room, usable, modest});
}

}  // namespace

std::string MemoryPlan::Summary() const {
  return fmt::format("{} of weights, {} for steps, and {} of cache for {} tokens", Bytes(weights), Bytes(scratch),
                     Bytes(Cache()), int64_t{capacity.pages} * kPageTokens);
}

EngineOptions::Batch DefaultBatch(const Device& device) {
  if (!device.IsGpu()) return EngineOptions::kCpuBatch;
  // As in vLLM, an A100 counts as small: its memory is large, but large batches slow it down.
  const bool large =
      device.Memory().total >= EngineOptions::kLargeGpuBytes && device.Name().find("A100") == std::string::npos;
  return large ? EngineOptions::kLargeGpuBatch : EngineOptions::kGpuBatch;
}

void ValidateOptions(const EngineOptions& options) {
  RequireCount("--max-model-len", options.max_model_len, 2);
  RequireCount("--max-num-seqs", options.max_num_seqs, 1);
  RequireCount("--max-num-batched-tokens", options.max_num_batched_tokens, 1);
  RequireCount("--num-gpu-blocks-override", options.num_gpu_blocks_override, 1);
  RequireCount("--max-logprobs", options.max_logprobs, 0);
  RequireCount("num_speculative_tokens", options.num_speculative_tokens, 0);
  const bool is_share = options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1;
  if (!is_share) {
    throw Error("--gpu-memory-utilization must be above 0 and at most 1, but is {}.", options.gpu_memory_utilization);
  }
}

MemoryPlan MeasureMemory(const Capacity& capacity, const Checkpoint& checkpoint, const Device& device) {
  const ModelMemory model = PlanModel(checkpoint, capacity.ForModel(), device);
  return {.capacity = capacity,
          .weights = model.weights,
          .scratch = model.activations + model.workspace +
                     Worker::DeviceBytes(capacity, checkpoint.config().vocabulary) +
                     (device.IsGpu() ? kDriverReserve : 0),
          .page = model.page};
}

MemoryPlan PlanMemory(const EngineOptions& options, const Checkpoint& checkpoint, const Device& device) {
  ValidateOptions(options);
  Capacity capacity = ChooseCapacity(options, checkpoint.config(), device);
  capacity.pages = static_cast<int>(ChoosePages(options, MeasureMemory(capacity, checkpoint, device), device));

  // A shorter context only shrinks the scratch, so the pages still fit.
  if (capacity.pages < PagesFor(capacity.context)) {
    const int held = capacity.pages * kPageTokens;
    if (options.max_model_len) {
      throw Error(
          "--max-model-len is {}, but the cache holds only {} tokens. Pass --max-model-len {} or enlarge the cache.",
          capacity.context, held, held);
    }
    LogWarning("The context is limited to the {} tokens that the cache holds, of the model's {}", held,
               capacity.context);
    capacity.context = held;
  }
  return MeasureMemory(capacity, checkpoint, device);
}

}  // namespace winnow
