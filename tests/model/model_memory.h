#pragma once

#include "model/footprint.h"

namespace winnow::test {

struct ModelMemory : BufferMemory {
  size_t weights = 0;
};

inline ModelMemory PlanModel(const Checkpoint& checkpoint, const ModelOptions& options, const DeviceSpec& device) {
  const Stage stage(checkpoint, options);
  return {PlanBuffers(stage, device), PlanWeights(checkpoint, stage, device).bytes};
}

}  // namespace winnow::test
