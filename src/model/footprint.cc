#include "model/footprint.h"

#include <utility>

#include "model/buffers.h"
#include "model/weights.h"

namespace winnow {

WeightMemory PlanWeights(const Checkpoint& checkpoint, const Stage& stage, const DeviceSpec& device) {
  Arena counter;
  WeightLayout layout = LayOutWeights(checkpoint, stage, device, counter);
  return {.bytes = counter.used(), .matrices = std::move(layout.matrices)};
}

BufferMemory PlanBuffers(const Stage& stage, const DeviceSpec& device) {
  return {.activations = Arena::Measure([&](Arena& arena) { LayOutActivations(stage, arena); }),
          .workspace = device.WorkspaceBytes(stage.DeviceWorkload()),
          .page = Arena::Measure([&](Arena& arena) { LayOutCaches(stage, 1, arena); })};
}

}  // namespace winnow
