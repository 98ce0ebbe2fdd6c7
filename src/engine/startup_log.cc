#include "engine/startup_log.h"

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/log.h"
#include "base/progress.h"
#include "base/units.h"

namespace winnow {
namespace {

std::span<const RankPlan> OwnRanks(const EngineOptions& options, const MemoryPlan& plan) {
  return std::span(plan.ranks).subspan(options.FirstRank(), options.HostRanks());
}

}  // namespace

void LogPlan(const EngineOptions& options, const MemoryPlan& plan) {
  if (options.log_plan) {
    for (const std::string& line : plan.Report()) LogInfo("{}", line);
  }
  for (const std::string& warning : plan.warnings) LogWarning("{}", warning);
  if (!options.speculation.synthetic_rates.empty()) {
    LogWarning(
        "SYNTHETIC ACCEPTANCE: drafts are accepted by chance, so THE TEXT IS MEANINGLESS. Use it only for timing");
  }
  if (!plan.Fits()) return;
  for (const RankPlan& rank : OwnRanks(options, plan)) {
    std::string part = rank.shard.ranks > 1 ? fmt::format("shard {} of ", rank.shard.rank) : "";
    if (plan.capacity.stages > 1) part += fmt::format("layers {}-{} of ", rank.layers.begin, rank.layers.end - 1);
    LogInfo("Loading {}{} on {}: {} of weights, and {} of cache for {} tokens", part, options.model.string(),
            rank.device, Bytes(rank.weights), Bytes(rank.cache), plan.CacheTokens());
    if (rank.offloaded_layers == 0) continue;
    LogInfo("The routed experts of {} layers stay in {} of host memory, with {} of expert cache on the GPU",
            rank.offloaded_layers, Bytes(rank.host_experts), Bytes(rank.expert_cache));
  }
  if (plan.capacity.swaps) {
    LogInfo("Evicted pages go to {} of host memory, which holds {} tokens", Bytes(plan.HostCacheBytes()),
            plan.HostCacheTokens());
  }
}

std::function<LoadProgress(int)> ShowLoading(const EngineOptions& options, const MemoryPlan& plan) {
  std::vector<Progress::Part> parts(options.FirstRank());
  for (const RankPlan& rank : OwnRanks(options, plan)) parts.push_back({0, rank.weights + rank.host_experts});
  return [parts, progress = std::make_shared<Progress>("Loaded", parts)](int rank) -> LoadProgress {
    return [progress, rank, size = static_cast<double>(parts[rank].size)](size_t done, size_t total) {
      progress->Set(rank, static_cast<size_t>(static_cast<double>(done) / static_cast<double>(total) * size));
    };
  };
}

size_t AvailableBytes(std::span<const DeviceSpec* const> hardware, bool with_driver) {
  size_t bytes = 0;
  for (const DeviceSpec* device : std::set(hardware.begin(), hardware.end())) {
    const DeviceMemory memory = device->Memory();
    bytes += memory.free + (with_driver ? memory.driver : 0);
  }
  return bytes;
}

void LogUse(const EngineOptions& options, const MemoryPlan& plan, size_t before, size_t after) {
  const size_t used = before - std::min(before, after);
  size_t planned = 0;
  for (const RankPlan& rank : OwnRanks(options, plan)) planned += rank.Total();
  LogInfo("Using {} of GPU memory, {:.1f}% of the {} planned", Bytes(used),
          100 * static_cast<double>(used) / static_cast<double>(planned), Bytes(planned));
}

}  // namespace winnow
