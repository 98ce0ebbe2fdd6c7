#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "device/offload/sliced_matrix.h"

namespace winnow::offload {

// Which slices of one matrix are in the GPU's slots. It evicts those of the least recently used expert.
class ExpertCache {
 public:
  ExpertCache(int experts, int slots);

  // Negative if it is not cached.
  int Slot(int expert, int slice) const { return slots_[expert][slice]; }
  int capacity() const { return capacity_; }
  // Larger for a later pass.
  int64_t LastUse(int expert) const { return last_use_[expert]; }

  // An expert that a pass uses keeps its slices until the next one begins.
  void BeginPass() { ++pass_; }
  void Use(int expert) { last_use_[expert] = pass_; }
  // Gives a slot to a slice of an expert in use. Negative if such experts hold them all.
  int Admit(int expert, int slice);

 private:
  int Evict();

  int capacity_;
  int filled_ = 0;
  int64_t pass_ = 0;
  std::vector<std::array<int32_t, kMaxSlices>> slots_;
  std::vector<int64_t> last_use_;
  std::vector<uint8_t> held_;  // The number of each expert's slices.
};

}  // namespace winnow::offload
