#pragma once

#include <cstddef>
#include <cstdint>

#include "model/layers/sublayer.h"

namespace winnow {

// One layer's latent and indexer caches, as one rank holds them.
struct MlaCache {
  CacheArray latent;
  CacheArray index;  // Without pages if the layer has no indexer.
};

// The middle of an MLA layer in one pass: the indexer selects each row's keys, and its queries attend to them. This is
// where ranks can divide their work in other ways than by heads. docs/internals/architecture.md describes them.
class SparseAttention {
 public:
  // `cache` must outlive any graph that records the operations.
  SparseAttention(const Stage& stage, int layer, const MlaCache& cache, LayerContext& context);

  // Whether the ranks may divide a pass of so many rows among them.
  static bool CanDivideRows(const Stage& stage, int rows) {
    return rows > kMaxExactRows && stage.config.heads >= stage.shard.ranks;
  }
  // Otherwise it needs no indexer queries.
  bool RanksKeys() const { return selects_ && pass_.position_bound > top_k_; }

  // Adds the operations that lead from `activations.queries` to `activations.attended`.
  void Run(const Matrix& value_up);

 private:
  void GatherCache();
  std::byte* Gather(const CacheArray& array, std::byte* to);
  void AttendToAllKeys(const Matrix& value_up);
  void AttendWithAllHeads(MlaOp op, int share);
  void AttendToOwnKeys(const Matrix& value_up);
  void SelectOwnKeys(int first, int count);
  void SelectKeys(int first, int count, const ContextShard& shard, int32_t* selection, KeyCandidates candidates = {});
  MlaOp Attend(int first, int count) const;
  bool DividesRows() const;
  bool HandsOnSelection() const;

  const Stage& stage_;
  int layer_;
  const MlaCache& cache_;
  LayerContext& context_;
  const Pass& pass_ = context_.pass;
  const Activations& activations_ = context_.activations;
  const ContextParallelArrays& exchanged_ = activations_.context_parallel;
  int top_k_ = stage_.config.index_top_k;
  int selection_width_ = SelectionWidth(top_k_, stage_.config.index_pool);
  bool selects_ = stage_.config.Kind(layer_).indexer && context_.runs_indexers;

  // Where the keys are read: in the rank's own cache, or in the gathered one.
  std::byte* latent_pages_ = cache_.latent.pages;
  std::byte* index_pages_ = cache_.index.pages;
  PageTable page_table_ = pass_.page_table;
};

}  // namespace winnow
