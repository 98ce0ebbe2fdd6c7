#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/modules.h"
#include "device/tensors.h"

namespace winnow {

// One rank's place in a tensor-parallel group. Each kind of layer says what the ranks divide of it. Outside the layers
// they divide the head's vocabulary and the MTP layer's joined input.
struct Shard {
  int rank = 0;
  int ranks = 1;
  int context_ranks = 1;  // -dcp. So many neighbouring ranks divide each sequence's cache.

  ContextShard Context() const { return {rank % context_ranks, context_ranks}; }
  // A page has kPageTokens on each of those ranks.
  int PageTokens() const { return kPageTokens * context_ranks; }

  // Of a width or a vocabulary. All slices but the last are as long as the first, a multiple of kColumnStep.
  Range Slice(int total) const;
  int WidestSlice(int total) const { return Shard{0, ranks}.Slice(total).count; }
  Range Heads(int heads) const;  // Fewer heads than ranks are repeated.

  // Of `total` rows or columns that belong to so many heads. A lone rank has no slice.
  std::optional<Range> SliceByHeads(int total, int heads) const;
  void SliceWidth(MlpModules& mlp) const;

  OuterModules Outer(const Architecture& config) const;
  DraftModules Draft(const Architecture& config) const;
};

}  // namespace winnow
