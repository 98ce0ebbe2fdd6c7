#pragma once

#include <cstddef>
#include <vector>

#include "model/stage.h"

// Exactly what a Model will allocate, in bytes of device memory. No weight is read.
namespace winnow {

// With nothing offloaded.
struct WeightMemory {
  size_t bytes = 0;
  std::vector<MatrixShape> matrices;
  std::vector<ExpertShapes> experts;  // Of each sparse layer.
};

struct BufferMemory {
  size_t activations = 0;
  size_t workspace = 0;  // The device's own.
  size_t page = 0;       // kPageTokens tokens in every cache of the stage, which may have none.
  size_t states = 0;     // Of all slots.
  size_t snapshot = 0;   // One slot's, in host memory.
  int cache_shards = 1;  // See Attention::CacheShards.
};

// This visits every module, and so is by far the slower. It throws Error if the device cannot hold one of them.
WeightMemory PlanWeights(const Checkpoint& checkpoint, const Stage& stage, const DeviceSpec& device);
BufferMemory PlanBuffers(const Stage& stage, const DeviceSpec& device);

}  // namespace winnow
