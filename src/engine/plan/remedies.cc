#include "engine/plan/remedies.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "base/units.h"

namespace winnow {
namespace {

constexpr size_t kGiB = size_t{1} << 30;
constexpr int kMostPercent = 98;  // Of a GPU's memory. The rest allows for what the plan only estimates.
constexpr int kFewestRows = 64;

// Something that can be changed, by 1 to `steps` steps. `turn` makes the change, and says it in the user's terms.
struct Adjustment {
  int steps = 0;
  std::function<std::string(Setup&, int step)> turn;
};

Adjustment Switch(bool applies, std::string change, const std::function<void(Setup&)>& turn) {
  return {applies ? 1 : 0, [turn, change = std::move(change)](Setup& setup, int /*step*/) {
            turn(setup);
            return change;
          }};
}

Adjustment Halving(const char* flag, std::optional<int> EngineOptions::* option, int value, int least) {
  return {static_cast<int>(std::bit_width(static_cast<unsigned>(value / least))) - 1, [=](Setup& setup, int step) {
            setup.options.*option = value >> step;
            return fmt::format("{} {}", flag, value >> step);
          }};
}

Adjustment ShorterContext(const Capacity& capacity) {
  return {capacity.ContextPages() - 1, [=](Setup& setup, int step) {
            setup.options.max_model_len = (capacity.ContextPages() - step) * capacity.PageTokens();
            return fmt::format("--max-model-len {}", *setup.options.max_model_len);
          }};
}

Adjustment HigherUtilization(double share) {
  const auto percent = static_cast<int>(std::floor(share * 100 + 1e-6));
  return {kMostPercent - percent, [=](Setup& setup, int step) {
            setup.options.gpu_memory_utilization = (percent + step) / 100.0;
            return fmt::format("--gpu-memory-utilization {:.2f}", setup.options.gpu_memory_utilization);
          }};
}

// For options that set the cache's size. It stays large enough for the context.
Adjustment SmallerCache(const MemoryPlan& failed) {
  const int pages = failed.capacity.pages;
  const size_t page = std::ranges::max(failed.ranks, {}, &RankPlan::page).page;
  return {pages - failed.capacity.ContextPages(), [=](Setup& setup, int step) {
            EngineOptions& options = setup.options;
            if (!options.num_gpu_blocks_override) {
              options.kv_cache_memory_bytes = (pages - step) * page;
              return fmt::format("--kv-cache-memory-bytes {}", *options.kv_cache_memory_bytes);
            }
            const int64_t blocks = int64_t{pages - step} * kPageTokens / options.block_size;
            options.num_gpu_blocks_override = static_cast<int>(std::max<int64_t>(blocks, 1));
            return fmt::format("--num-gpu-blocks-override {}", *options.num_gpu_blocks_override);
          }};
}

// In whole GiB.
Adjustment SmallerHostCache(size_t bytes) {
  const auto gibibytes = static_cast<int>(CeilDiv(bytes, kGiB));
  return {gibibytes, [=](Setup& setup, int step) {
            setup.options.kv_offloading_bytes = (gibibytes - step) * kGiB;
            return fmt::format("--kv-offloading-size {}", gibibytes - step);
          }};
}

// What a user would least like to give up comes first.
std::vector<Adjustment> Flags(const Architecture& config, const Setup& setup, const MemoryPlan& failed) {
  const EngineOptions& options = setup.options;
  const Capacity& capacity = failed.capacity;
  const bool on_gpu = setup.rank_devices.front().device->IsGpu();
  const bool can_divide_cache = !config.IsRecurrent() && failed.ranks.front().cache_shards < capacity.shard.ranks;
  const char* size_flag = options.num_gpu_blocks_override ? "--num-gpu-blocks-override" : "--kv-cache-memory-bytes";
  return {
      options.max_model_len ? ShorterContext(capacity) : Adjustment(),
      Switch(capacity.drafts > 0, "no --speculative-config", [](Setup& s) { s.options.num_speculative_tokens = 0; }),
      Switch(on_gpu && capacity.graphs != GraphMode::kNone, "--enforce-eager",
             [](Setup& s) { s.options.enforce_eager = true; }),
      Halving("--max-num-seqs", &EngineOptions::max_num_seqs, capacity.slots, 1),
      capacity.snapshots > 0 ? Halving("--num-state-snapshots", &EngineOptions::num_state_snapshots, capacity.snapshots,
                                       EngineOptions::kLeastSnapshots)
                             : Adjustment(),
      Halving("--max-num-batched-tokens", &EngineOptions::max_num_batched_tokens, capacity.rows,
              std::max(capacity.chain, kFewestRows)),
      Switch(capacity.cache_format != CacheFormat::kFp8, "--kv-cache-dtype fp8",
             [](Setup& s) { s.options.kv_cache_dtype = CacheFormat::kFp8; }),
      Switch(can_divide_cache, fmt::format("-dcp {}", capacity.shard.ranks),
             [](Setup& s) { s.options.decode_context_parallel_size = s.options.tensor_parallel_size; }),
      capacity.swaps ? SmallerHostCache(options.kv_offloading_bytes) : Adjustment(),
      options.SetsCacheSize() ? SmallerCache(failed) : Adjustment(),
      Switch(options.SetsCacheSize(), fmt::format("no {}", size_flag),
             [](Setup& s) {
               if (!std::exchange(s.options.num_gpu_blocks_override, {})) s.options.kv_cache_memory_bytes.reset();
             }),
      Switch(options.layer_partition.has_value(), "no VLLM_PP_LAYER_PARTITION",
             [](Setup& s) { s.options.layer_partition.reset(); }),
      Switch(capacity.offloads && options.offload.cache_bytes, "no --expert-cache-gb",
             [](Setup& s) { s.options.offload.cache_bytes.reset(); }),
      on_gpu && !options.SetsCacheSize() ? HigherUtilization(options.gpu_memory_utilization) : Adjustment(),
  };
}

// From `fewest` stages up to `most`. The new GPUs are like the last one.
Adjustment MoreGpus(int fewest, int most) {
  const int stages = fewest - 1;
  return {most - stages, [=](Setup& setup, int step) {
            setup.rank_devices.resize(static_cast<size_t>(stages + step) * setup.options.tensor_parallel_size,
                                      setup.rank_devices.back());
            const bool was_split = std::exchange(setup.options.layer_partition, {}).has_value();
            return fmt::format("-pp {} on {} GPUs{}", stages + step, setup.rank_devices.size(),
                               was_split ? " and no VLLM_PP_LAYER_PARTITION" : "");
          }};
}

// In whole GiB, with nothing else running.
Adjustment MoreMemory(const MemoryPlan& failed, bool on_gpu) {
  const size_t most = std::ranges::max(failed.ranks, {}, &RankPlan::Total).Total();
  return {static_cast<int>(2 * CeilDiv(most, kGiB)), [=](Setup& setup, int gibibytes) {
            for (RankDevice& rank_device : setup.rank_devices) {
              rank_device.memory.total = gibibytes * kGiB;
              rank_device.memory.free =
                  rank_device.memory.total - std::min(rank_device.memory.total, rank_device.memory.driver);
            }
            return fmt::format("{} GiB of free {}memory{}", gibibytes, on_gpu ? "GPU " : "",
                               setup.rank_devices.size() > 1 ? " for each rank" : "");
          }};
}

// In whole GiB that are free, beyond what there are.
Adjustment MoreHostMemory(const Setup& setup, const MemoryPlan& failed) {
  size_t weights = 0;
  for (const RankPlan& rank : failed.ranks) weights += rank.weights + rank.host_experts + rank.HostCache();
  const size_t free = setup.rank_devices.front().host_memory / kGiB;
  return {static_cast<int>(2 * CeilDiv(weights, kGiB)), [=](Setup& changed, int step) {
            for (RankDevice& rank_device : changed.rank_devices) rank_device.host_memory = (free + step) * kGiB;
            return fmt::format("{} GiB of free host memory", free + step);
          }};
}

// Turns the knobs together as far as they go, then each in order back as far as it can.
std::optional<Remedy> Turn(Planner& planner, const Setup& setup, const std::vector<Adjustment>& adjustments) {
  std::vector<int> steps;
  steps.reserve(adjustments.size());
  for (const Adjustment& adjustment : adjustments) steps.push_back(std::max(adjustment.steps, 0));

  std::optional<Remedy> remedy;  // The last that fitted.
  const auto fits = [&] {
    Setup changed = setup;
    std::vector<std::string> changes;
    for (size_t i = 0; i < adjustments.size(); ++i) {
      if (steps[i] > 0) changes.push_back(adjustments[i].turn(changed, steps[i]));
    }
    if (changes.empty()) return false;
    const MemoryPlan plan = planner.Plan(changed);
    if (plan.Fits()) remedy = {fmt::format("{}", fmt::join(changes, " and ")), plan.CacheTokens()};
    return plan.Fits();
  };
  if (!fits()) return std::nullopt;
  for (int& step : steps) {
    step = Bisect(step, -1, [&](int tried) {
      step = tried;
      return fits();
    });
  }
  return remedy;
}

}  // namespace

std::vector<Remedy> FindRemedies(Planner& planner, Setup setup, const MemoryPlan& failed) {
  const std::vector<Adjustment> flags = Flags(planner.config(), setup, failed);
  // Left to itself, the context would shrink until a change that is of no use fitted.
  if (!setup.options.SetsCacheSize()) setup.options.max_model_len = failed.capacity.context;

  std::vector<Remedy> remedies;
  const auto attempt = [&](const std::vector<Adjustment>& adjustments) {
    if (std::optional<Remedy> remedy = Turn(planner, setup, adjustments)) remedies.push_back(std::move(*remedy));
  };
  for (const Adjustment& flag : flags) attempt({flag});
  if (remedies.empty()) attempt(flags);

  const bool on_gpu = setup.rank_devices.front().device->IsGpu();
  if (on_gpu) {
    // If there are GPUs to spare, all of them give the most cache.
    const RankDevice& last = setup.rank_devices.back();
    const int owned = last.host_gpus * (last.host + 1) / setup.options.tensor_parallel_size;
    attempt({MoreGpus(std::max(setup.Stages() + 1, std::min(owned, planner.layers())), planner.layers())});
  }
  attempt({MoreMemory(failed, on_gpu)});
  if (on_gpu) {
    const auto offload = [](Setup& s) { s.options.offload.automatic = true; };
    attempt(
        {MoreHostMemory(setup, failed), Switch(!setup.options.offload.automatic, "--cpu-offload-gb auto", offload)});
  }
  return remedies;
}

}  // namespace winnow
