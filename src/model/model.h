#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "comm/communicator.h"
#include "device/device.h"
#include "model/arena.h"
#include "model/layout.h"
#include "model/stage.h"

namespace winnow {

// What one pipeline stage hands to the next.
struct IntermediateTensors {
  const Bf16* hidden = nullptr;        // [.., Architecture::ResidualWidth()]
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
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  bool IsFirstStage() const { return stage_.first; }
  bool IsLastStage() const { return stage_.last; }
  // In its IntermediateTensors.
  bool NeedsSelection() const { return stage_.config.Kind(stage_.layers.begin).ReusesSelection(); }

  // Runs the stage's layers and writes the rows' caches. The first stage embeds the rows' tokens; the others need
  // `input`. The result lasts until the next Forward or Draft, and lies in the same place every time.
  IntermediateTensors Forward(const Pass& pass, const IntermediateTensors& input = {});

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

  // Runs the MTP layer on one row for each sequence, and returns their logits, [draft_rows.rows.count, vocabulary].
  // At step 0, draft row i is row draft_row_index[i] of CacheDraftRows. At each later step it is one position further
  // on, with the last draft as its token. Unless drafts share their selection, those positions are written, so they
  // need pages.
  const float* Draft(int step, const Pass& draft_rows, const int32_t* draft_row_index);

  // All that the stage keeps of its tokens.
  std::vector<CacheArray> CacheArrays() const;
  // What a snapshot holds, with slots for pages. See Attention::StateArrays.
  const std::vector<CacheArray>& StateArrays() const { return state_arrays_; }
  // `snapshot` is on the device.
  void CopyState(const int32_t* snapshot, int to_slot);

  // For benchmarks: stands in for a prefill of every page.
  void RandomizeCaches(uint64_t key);
  // The mean over the stage's sparse layers in the last Forward, which had `rows` rows, or 0 if there are none. Waits
  // for the device.
  double DistinctExperts(int rows);

 private:
  const DecoderLayer& DraftLayer() const { return layout_.layers.back(); }
  void GatherInput(OpList& ops, const Rows& rows, const IntermediateTensors& input) const;
  void JoinDraftInput(OpList& ops, const Rows& rows, bool normed_state, const Hidden& out) const;

  Device& device_;
  Communicator* peers_;
  Stage stage_;
  int pages_;
  Arena weight_memory_, activation_memory_, cache_memory_, state_memory_;
  std::vector<CacheArray> state_arrays_;
  StageLayout layout_;
  const Activations& activations_ = layout_.activations;
};

}  // namespace winnow
