#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/config.h"
#include "device/device.h"
#include "engine/capacity.h"
#include "engine/step.h"
#include "model/arena.h"
#include "model/layers/sublayer.h"

namespace winnow {

// Under -dcp, the ranks can exchange a step's queries and results, or else its sequences' keys. This chooses the second
// way where it moves fewer bytes, as it does for a long chunk, and then writes the step's GatheredCache.
class CacheGatherer {
 public:
  CacheGatherer(const Capacity& capacity, const Architecture& config);

  void Layout(Arena& arena);
  void Apply(const PageGrant& grant);
  // Every rank of every stage decides alike.
  std::optional<GatheredCache> Plan(const Step& step, Device& device) const;

 private:
  int TableStride() const { return capacity_.ContextPages() * capacity_.shard.context_ranks; }

  Capacity capacity_;
  int heads_;                                // Of the ranks that divide a cache.
  std::vector<std::vector<int32_t>> slots_;  // The pages of each.
  int32_t* pages_ = nullptr;                 // [GatheredPages()]
  int32_t* page_table_ = nullptr;            // [slots, TableStride()]
};

}  // namespace winnow
