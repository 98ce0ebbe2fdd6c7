#pragma once

#include "checkpoint/config.h"
#include "checkpoint/modules.h"

namespace winnow {

// One rank's place in a tensor-parallel group. It holds a slice of the attention heads, of every MLP's width, of the
// head's vocabulary and of the MTP layer's joined input. It holds all else whole, so every rank selects and routes
// alike.
struct Shard {
  int rank = 0;
  int ranks = 1;

  // Throws Error unless every rank gets a slice of everything.
  void Check(const Architecture& config) const;

  // Of a width or a vocabulary. All slices but the last are as long as the first, a multiple of kColumnStep.
  Range Slice(int total) const;
  Range Heads(int heads) const;  // Fewer heads than ranks are repeated.

  OuterModules Outer(const Architecture& config) const;
  LayerModules Layer(const Architecture& config, int layer) const;
  DraftModules Draft(const Architecture& config) const;
};

}  // namespace winnow
