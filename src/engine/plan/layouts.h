#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/plan/planner.h"
#include "engine/plan/speed_estimate.h"

namespace winnow {

// One way to divide a model among GPUs.
struct Layout {
  MemoryPlan plan;
  std::optional<SpeedEstimate> speed;

  std::string Flags() const;  // Such as "-tp 2 -pp 3".
};

// Those that use all of the setup's devices and fit, in place of its own -tp, -pp and -dcp. The fastest for one request
// comes first.
std::vector<Layout> CompareLayouts(const Checkpoint& checkpoint, const Setup& setup);

// A table for people to read.
std::vector<std::string> ReportLayouts(const std::vector<Layout>& layouts);

// If the model cannot be divided among so many ranks, throws Error with the largest -tp that would use the same GPUs.
void RequireDivisible(const Checkpoint& checkpoint, const EngineOptions& options);

}  // namespace winnow
