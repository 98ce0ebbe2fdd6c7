#pragma once

#include <cstddef>
#include <initializer_list>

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

// What one layer does in one pass.
struct LayerWork {
  int sequences = 1;
  int rows = 1;     // Of each sequence.
  int context = 0;  // Cached tokens of each sequence.
  double distinct_experts = 0;
  bool runs_indexers = true;

  double Keys() const { return context + rows; }  // Of each sequence.
};

// Of the slices that a rank holds.
double StoredBytes(const Checkpoint& checkpoint, std::initializer_list<Module> modules);
double StoredBytes(const Checkpoint& checkpoint, const MlpModules& mlp);

}  // namespace winnow
