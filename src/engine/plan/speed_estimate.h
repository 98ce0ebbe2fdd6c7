#pragma once

#include <optional>

#include "checkpoint/checkpoint.h"
#include "engine/capacity.h"
#include "engine/plan/cards.h"
#include "engine/plan/memory_plan.h"

// Estimates of decoding without drafts, from the bytes that a step reads and the cards' data sheets.
namespace winnow {

// Of one rank's step, without the interconnect and without what it would read from host memory.
double EstimateStepSeconds(const Checkpoint& checkpoint, const Capacity& rank, const Card& card, int sequences,
                           int context);

// In tokens a second.
struct SpeedEstimate {
  static constexpr int kContext = 8192;
  static constexpr int kMostRequests = 64;

  double one_request = 0;
  int requests = 0;          // As many as can run at once, up to kMostRequests...
  double many_requests = 0;  // ...and all of theirs together.
};

// Nothing unless each rank's device is a known card.
std::optional<SpeedEstimate> EstimateSpeed(const Checkpoint& checkpoint, const MemoryPlan& plan);

}  // namespace winnow
