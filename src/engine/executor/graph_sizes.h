#pragma once

#include <cstdint>
#include <vector>

#include "engine/capacity.h"
#include "engine/executor/step_tables.h"
#include "model/stage.h"

namespace winnow {

// Every number up to 8, and then four to each doubling, up to `most`: under a fifth is padding. None is padded past
// `fence`.
std::vector<int> CaptureSizes(int most, int fence = kMaxExactRows);

// The graphs that a worker records, each list in ascending order. A step is padded with dead rows to the next size.
//
// A usual decode step is one graph. Any other is made of pieces, each of which depends on a single number: the forward
// pass on the rows, and a draft pass on the sequences. What lies between them varies in more ways, and is launched
// directly.
struct GraphSizes {
  GraphSizes(const Capacity& capacity, bool last_stage);

  // About how many kernels they all hold on a GPU.
  int64_t EstimateKernels(const Capacity& capacity, const Stage& stage) const;

  std::vector<StepSize> whole;  // Only on the last stage. On the others, the forward pass is all of a step.
  std::vector<int> forward;     // Rows.
  std::vector<int> drafts;      // Sequences. Each size has a graph for every pass.
};

}  // namespace winnow
