#pragma once

#include <cstddef>
#include <string>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "engine/capacity.h"
#include "engine/options.h"

namespace winnow {

// Everything that a worker will take on its device, in bytes.
struct MemoryPlan {
  Capacity capacity;
  size_t weights = 0;
  size_t scratch = 0;  // Activations, workspace, the worker's tables, and a reserve for graphs.
  size_t page = 0;

  size_t Cache() const { return page * capacity.pages; }
  size_t Total() const { return weights + scratch + Cache(); }
  std::string Summary() const;
};

// The defaults of max_num_seqs and max_num_batched_tokens on this device.
EngineOptions::Batch DefaultBatch(const Device& device);

// Throws Error if an option is out of range.
void ValidateOptions(const EngineOptions& options);

// What a given capacity costs. It reads no weight and allocates nothing, and neither does PlanMemory.
MemoryPlan MeasureMemory(const Capacity& capacity, const Checkpoint& checkpoint, const Device& device);

// Settles the options' sizes, and gives the cache what is left. Throws Error, naming what would fit, if they do not.
MemoryPlan PlanMemory(const EngineOptions& options, const Checkpoint& checkpoint, const Device& device);

}  // namespace winnow
