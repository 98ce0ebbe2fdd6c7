#include "engine/plan/offloading.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/units.h"

namespace winnow {
namespace {

constexpr double kSpareShare = 0.9;               // For the expert cache. The rest lets the KV cache keep prefixes.
constexpr size_t kServerBytes = size_t{2} << 30;  // Of host memory, for all else that the server does.

// The context takes what it needs up to the first. Up to the second, which coding agents need, it leaves the expert
// cache half as much as it takes.
constexpr int kModestContext = 32768;
constexpr int kAgentContext = 131072;

size_t Share(size_t bytes, double share) { return static_cast<size_t>(static_cast<double>(bytes) * share); }

}  // namespace

RankPlan Offloading(RankPlan rank, const RankExperts& experts, int layers) {
  OffloadSetup setup = experts.all;
  setup.layers.resize(layers);
  size_t moved = 0;
  for (const auto& [gate_up, down] : setup.layers) {
    moved = experts.device.MatrixBytes(gate_up) + experts.device.MatrixBytes(down);
    rank.weights -= moved;
  }
  if (experts.ends_with_mtp && layers == std::ssize(experts.all.layers)) rank.draft_weights -= moved;
  const OffloadBytes bytes = SizeOffload(setup);
  rank.workspace += bytes.workspace;
  rank.offloaded_layers = layers;
  rank.host_experts = bytes.experts;
  rank.host_workspace = bytes.host_workspace;
  return rank;
}

int MostOffloadedLayers(const OffloadOptions& options, std::span<const ExpertShapes> layers) {
  int count = 0;
  for (size_t bytes = 0; count < std::ssize(layers); ++count) {
    bytes += HostBytes(layers[count]);
    if (!options.automatic && bytes > options.bytes) break;
  }
  return count;
}

RankPlan PlanOffload(const OffloadOptions& options, const RankPlan& rank, const RankExperts& experts,
                     const OffloadGoal& goal) {
  const std::vector<ExpertShapes>& all = experts.all.layers;
  const int most =
      goal.layers ? std::min(*goal.layers, static_cast<int>(all.size())) : MostOffloadedLayers(options, all);
  for (int count = options.automatic && !goal.layers ? 0 : most;; ++count) {
    RankPlan plan = Offloading(rank, experts, count);
    const size_t needed = plan.Total() + goal.kv_cache;
    const size_t ceiling = std::min(plan.budget, goal.ceiling);
    const size_t spare = ceiling - std::min(ceiling, needed);
    plan.expert_cache = std::min(options.cache_bytes.value_or(Share(spare, kSpareShare)), plan.host_experts);
    const bool is_ample = options.cache_bytes || plan.expert_cache >= Share(plan.host_experts, goal.cache_share);
    if (count == most || (is_ample && needed + plan.expert_cache <= plan.budget)) return plan;
  }
}

bool LeavesRoomForExperts(const OffloadOptions& options, const MemoryPlan& plan) {
  const int context = plan.capacity.context;
  if (context > kAgentContext && options.automatic) return false;
  if (context <= kModestContext || options.cache_bytes) return true;
  return std::ranges::all_of(plan.ranks, [&](const RankPlan& rank) {
    const size_t ample = Share(rank.host_experts, kExpertCacheShares[0]);
    return rank.expert_cache >=
           (context > kAgentContext ? ample : std::min(ample, rank.page * plan.capacity.ContextPages() / 2));
  });
}

size_t OffloadedBytes(std::span<const RankPlan> ranks) {
  size_t bytes = 0;
  for (const RankPlan& rank : ranks) bytes += rank.host_experts;
  return bytes;
}

std::optional<std::string> FindHostShortfall(std::span<const RankPlan> ranks, size_t host_memory) {
  const size_t experts = OffloadedBytes(ranks);
  size_t cache = 0;
  size_t needed = std::min(kServerBytes, host_memory / 16);
  for (const RankPlan& rank : ranks) {
    cache += rank.HostCache();
    needed += rank.HostTotal();
  }
  if (needed <= host_memory) return std::nullopt;
  std::vector<std::string> parts;
  if (experts > 0 || cache == 0) parts.push_back(fmt::format("{} of experts", Bytes(experts)));
  if (cache > 0) parts.push_back(fmt::format("{} of KV cache", Bytes(cache)));
  return fmt::format("offloading {} needs {} of host memory, but only {} is free, and they must not be swapped",
                     fmt::join(parts, " and "), Bytes(needed), Bytes(host_memory));
}

}  // namespace winnow
