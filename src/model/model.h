#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "comm/communicator.h"
#include "device/device.h"
#include "model/arena.h"
#include "model/buffers.h"
#include "model/stage.h"
#include "model/weights.h"

namespace winnow {

// Rows, and where their sequences' caches are.
struct Pass {
  Rows rows;
  PageTable page_table;
  int position_bound = 0;  // Above every live row's position.
};

// What one pipeline stage hands to the next.
struct Handoff {
  const Bf16* hidden = nullptr;        // [.., hidden] The residual stream.
  const int32_t* index = nullptr;      // [rows] Each row's line of `hidden`. Null means 0, 1, 2...
  const int32_t* selection = nullptr;  // [rows, index_top_k] Read only by a stage that starts on a shared layer.
};

// A DSA or dense decoder and its MTP layer, or one pipeline stage of them, with its weights, activations and caches.
//
// A step calls Forward, Logits and Sample, then with drafts CacheDraftRows, and Draft and Sample for each. These only
// run operations, on memory that never moves, so a graph can record them. The ranks of a group must all make the same
// calls.
class Model {
 public:
  // Reserves the device's workspace and loads the weights. The checkpoint is not needed afterwards. Only one of
  // several shards needs `peers`.
  Model(const Checkpoint& checkpoint, const ModelOptions& options, int pages, Device& device,
        Communicator* peers = nullptr);

  bool IsFirstStage() const { return stage_.first; }
  bool IsLastStage() const { return stage_.last; }
  // In its Handoff.
  bool NeedsSelection() const { return !stage_.config.grouped && !stage_.config.Kind(stage_.layers.begin).indexer; }

  // Runs the stage's layers and writes the rows' caches. The first stage embeds the rows' tokens; the others need
  // `input`. The result lasts until the next Forward or Draft.
  Handoff Forward(const Pass& pass, const Handoff& input = {});

  // [count, vocabulary] for the rows index[0..count) of the last Forward; null means 0, 1, 2... It may be called
  // repeatedly until Draft is. Logits and Draft always return the same buffer, of which a shard writes only its slice.
  const float* Logits(int count, const int32_t* index);
  // Completes those lines with the other shards' slices: all of them, or those not 0 in `wanted`.
  void GatherLogits(int count, const int32_t* wanted = nullptr);
  // Runs the operation on those logits. It also completes the target's lines whose sequences want logprobs.
  void Sample(const SampleOp& op);

  // Writes the MTP layer's cache for the rows of the last Forward. Here `pass.rows.token` is each row's NEXT token, and
  // rejected rows are dead.
  void CacheDraftRows(const Pass& pass);

  // Runs the MTP layer on one row for each sequence, and returns their logits, [tips.rows.count, vocabulary].
  // At step 0, tip i is row tip_index[i] of CacheDraftRows. At each later step it is one position further on, with the
  // last draft as its token. Unless drafts share their selection, those positions are written, so they need pages.
  const float* Draft(int step, const Pass& tips, const int32_t* tip_index);

  // For benchmarks: stands in for a prefill of every page.
  void RandomizeCaches(uint64_t key);
  // The mean over the stage's sparse layers in the last Forward, which had `rows` rows, or 0 if there are none. Waits
  // for the device.
  double DistinctExperts(int rows);

 private:
  // Grouped attention reads only the first.
  struct KeyUse {
    bool writes_cache;
    bool selects;              // Runs the layer's indexer, into Activations::selection.
    const int32_t* selection;  // What the layer attends to.
  };

  // Layers are counted from the stage's first.
  int DraftLayer() const { return stage_.layers.end - stage_.layers.begin; }
  // Otherwise every row attends to all of its keys.
  bool MustRankKeys(const Pass& pass) const { return pass.position_bound > stage_.config.index_top_k; }

  void RunLayer(int layer, const Pass& pass, const KeyUse& keys, const float* next_norm);
  // Each shard runs the operation on its slice of the inputs, and their results are summed.
  void RunSliced(ProjectOp op);
  void RunSliced(FeedForwardOp op);
  // These two fill Activations::attended.
  void AttendToAll(int layer, const Pass& pass, bool writes_cache);
  void AttendToSelection(int layer, const Pass& pass, const KeyUse& keys);
  // These two make no queries.
  PrepareGroupedOp CacheGroupedRows(int layer, const Pass& pass, const Normed& x) const;
  PrepareAttentionOp CacheLatentRows(int layer, const Pass& pass, const Normed& x) const;
  void SelectKeys(int layer, const Pass& pass);
  void JoinDraftInput(const Rows& rows, bool normed_state, const Hidden& out);

  Device& device_;
  Communicator* peers_;
  Stage stage_;
  int pages_;
  Arena weight_memory_, activation_memory_, cache_memory_;
  Weights weights_;
  Activations activations_;
  std::vector<LayerCache> caches_;
};

}  // namespace winnow
