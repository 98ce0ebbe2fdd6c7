#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string>

#include "device/offload.h"
#include "engine/options.h"
#include "engine/plan/memory_plan.h"

// How many layers' routed experts a rank keeps in host memory, and how much of its GPU caches them.
namespace winnow {

// With `auto`, the expert cache should hold the first of these shares of the offloaded experts for which the host has
// memory.
inline constexpr double kExpertCacheShares[] = {1.0 / 4, 1.0 / 8, 1.0 / 16, 0};

// What a rank could offload, in the order in which it does.
struct RankExperts {
  const DeviceSpec& device;
  OffloadSetup all;
  bool ends_with_mtp = false;
};

struct OffloadGoal {
  size_t kv_cache = 0;  // Bytes that must be left for it.
  double cache_share = kExpertCacheShares[0];
  size_t ceiling = std::numeric_limits<size_t>::max();  // Of the total, for a cache of the default size.
  std::optional<int> layers;                            // In place of the options' choice.
};

// `rank` has its budget, all of its weights and no KV cache.
RankPlan PlanOffload(const OffloadOptions& options, const RankPlan& rank, const RankExperts& experts,
                     const OffloadGoal& goal);

// `rank` with the first so many layers offloaded, and no expert cache yet.
RankPlan Offloading(RankPlan rank, const RankExperts& experts, int layers);

// The most of those layers that the options allow.
int MostOffloadedLayers(const OffloadOptions& options, std::span<const ExpertShapes> layers);

// Whether a context that nobody asked for may be so long, where the KV cache competes with the experts.
bool LeavesRoomForExperts(const OffloadOptions& options, const MemoryPlan& plan);

size_t OffloadedBytes(std::span<const RankPlan> ranks);

// Why the ranks of one host would swap, with so much memory free there.
std::optional<std::string> FindHostShortfall(std::span<const RankPlan> ranks, size_t host_memory);

}  // namespace winnow
