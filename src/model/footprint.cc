#include "model/footprint.h"

#include "model/layout.h"

namespace winnow {

WeightMemory PlanWeights(const Checkpoint& checkpoint, const Stage& stage, const DeviceSpec& device) {
  Arena counter;
  std::vector<WeightWriter> writers;
  WeightPlacer place(checkpoint, device, counter, writers);
  StageLayout(stage).PlaceWeights(place);
  return {.bytes = counter.used(), .matrices = place.matrices(), .experts = place.experts()};
}

BufferMemory PlanBuffers(const Stage& stage, const DeviceSpec& device) {
  StageLayout layout(stage);
  return {.activations = Arena::Measure([&](Arena& arena) { layout.PlaceActivations(arena); }),
          .workspace = device.WorkspaceBytes(layout.scratch.workload),
          .page = Arena::Measure([&](Arena& arena) { layout.PlaceCaches(1, arena); }),
          .states = Arena::Measure([&](Arena& arena) { layout.PlaceStates(arena); }),
          .snapshot = PackedBytes(layout.StateArrays()),
          .cache_shards = layout.layers.front().attention().CacheShards()};
}

}  // namespace winnow
