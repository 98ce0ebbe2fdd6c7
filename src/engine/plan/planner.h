#pragma once

#include <cstddef>
#include <cstdlib>
#include <map>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device_spec.h"
#include "engine/options.h"
#include "engine/plan/memory_plan.h"
#include "engine/plan/offloading.h"
#include "model/footprint.h"

namespace winnow {

// One rank's device, and its part of that device's memory.
struct RankDevice {
  const DeviceSpec* device = nullptr;
  DeviceMemory memory;
  bool shared = false;  // Some ranks, if not this one, share a device.
  int host = 0;
  size_t host_memory = 0;  // That is free there.
  int host_gpus = 0;       // All that it has, used or not.
};
std::vector<RankDevice> SeatRanks(std::span<const DeviceSpec* const> devices);

MemoryPlan PlanMemory(const EngineOptions& options, const Checkpoint& checkpoint, std::vector<RankDevice> rank_devices);

// What a plan is made for.
struct Setup {
  EngineOptions options;
  std::vector<RankDevice> rank_devices;

  int Stages() const { return static_cast<int>(rank_devices.size()) / options.tensor_parallel_size; }
};

// The defaults of max_num_seqs and max_num_batched_tokens on a device with that much memory.
EngineOptions::Batch DefaultBatch(const DeviceSpec& device, size_t total_bytes, bool offloads);

// Throws Error if an option is out of range.
void ValidateOptions(const EngineOptions& options);

// The value nearest to `fails` for which `holds` was seen to be true, or else `passes`. Either may be the larger.
template <typename Predicate>
int Bisect(int passes, int fails, const Predicate& holds) {
  while (std::abs(fails - passes) > 1) {
    const int middle = std::midpoint(passes, fails);
    (holds(middle) ? passes : fails) = middle;
  }
  return passes;
}

// Makes plans for one checkpoint. Laying out its weights is slow, so it remembers their sizes from plan to plan.
class Planner {
 public:
  explicit Planner(const Checkpoint& checkpoint) : checkpoint_(checkpoint), layers_(checkpoint.config().LayerCount()) {}

  const Architecture& config() const { return checkpoint_.config(); }
  int layers() const { return layers_; }

  // Without remedies.
  MemoryPlan Plan(const Setup& setup);
  // What a given capacity costs with nothing offloaded. The budget is left at 0.
  RankPlan Measure(const Capacity& capacity, const RankDevice& rank_device);
  // The same for one stage within all of its device's free memory, offloading as the options ask.
  RankPlan MeasureAlone(const OffloadOptions& options, const Capacity& capacity, const RankDevice& rank_device);

 private:
  // Of a layer as a stage of its own, so the first and the last count what goes with them.
  struct LayerCost {
    size_t weights;
    double time;
    std::vector<ExpertShapes> experts;  // With the last layer, the MTP layer's too.
  };

  MemoryPlan PlanLongest(const Setup& setup);
  MemoryPlan PlanContext(const Setup& setup, int context);
  MemoryPlan PlanStages(const Setup& setup, const Capacity& capacity, const std::vector<LayerRange>& stages);
  void MeasureRanks(const Setup& setup, const std::vector<LayerRange>& stages, MemoryPlan& plan);
  void Offload(const Setup& setup, MemoryPlan& plan);
  RankExperts ExpertsOf(const Capacity& capacity, const DeviceSpec& device);
  std::vector<LayerRange> Split(const Setup& setup, Capacity capacity, const OffloadOptions& offload);
  RankPlan MeasureBuffers(const Capacity& capacity, const DeviceSpec& device) const;

  const WeightMemory& Weights(const ModelOptions& options, const DeviceSpec& device);
  const std::vector<LayerCost>& LayerCosts(Capacity capacity, int depth, const DeviceSpec& device);

  const Checkpoint& checkpoint_;
  int layers_;
  std::map<std::tuple<const DeviceSpec*, int, int, int, bool>, WeightMemory>
      weights_;                                                         // By layers, shard and MTP layer.
  std::map<std::pair<bool, int>, std::vector<LayerCost>> layer_costs_;  // By the MTP layer and the depth.
};

}  // namespace winnow
