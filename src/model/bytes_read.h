#pragma once

#include <cstddef>

#include "model/stage.h"

namespace winnow {

struct StepShape {
  int sequences = 1;
  int rows = 1;                 // Of each sequence.
  int context = 0;              // Cached tokens of each sequence.
  double distinct_experts = 0;  // In a sparse layer, on average.
  int drafts = 0;
};

// The least that a decode step reads: the weights that it needs, at their size in the checkpoint, and its cache rows.
// A weight counts once in the target's pass, and once in each draft step, since each waits for the one before.
size_t FloorBytes(const Checkpoint& checkpoint, const ModelOptions& options, const StepShape& step);

}  // namespace winnow
