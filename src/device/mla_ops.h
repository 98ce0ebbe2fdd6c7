#pragma once

#include <cstdint>

#include "device/tensors.h"

// Multi-head latent attention (MLA) over the keys that the indexer selects. See layer_ops.h for the precision.
namespace winnow {

struct MlaWeights {
  int heads = 0;
  Matrix q_a;  // [q_rank, hidden]
  const float* q_a_norm = nullptr;
  Matrix q_b;   // [heads * (nope + RopeDim()), q_rank]
  Matrix kv_a;  // [kLatentDim + RopeDim(), hidden]
  const float* kv_a_norm = nullptr;
  Matrix key_up;  // heads x [kLatentDim, nope] The key half of kv_b_proj, transposed.

  // kRopeDim, or 0 for a model without RoPE, whose keys and queries have zeros there.
  WINNOW_PORTABLE int RopeDim() const { return kv_a.shape.rows - kLatentDim; }
};

struct IndexerWeights {
  Matrix wq_b;                         // [heads * kIndexDim, q_rank]
  Matrix wk;                           // [kIndexDim, hidden]
  const float* k_norm = nullptr;       // [kIndexDim] A LayerNorm, with kIndexNormEpsilon.
  const float* k_norm_bias = nullptr;  // [kIndexDim]
  Matrix weights_proj;                 // [heads, hidden]
};

inline constexpr float kIndexNormEpsilon = 1e-6F;

// Everything between a layer's input and its attention. Each of the four results is made if its pointer is set.
// The query latent is held as a Normed and the output of q_b as BF16; all else stays FP32 until it is stored.
struct PrepareMlaOp {
  Rows rows;
  Normed x;  // Its epsilon serves the latent norms too.
  MlaWeights attention;
  IndexerWeights indexer;
  Rope rope;        // Rotates the last kRopeDim values of each query and key.
  Rope index_rope;  // Rotates the first kRopeDim values of each indexer query and key.
  PageTable page_table;

  Bf16* queries = nullptr;     // [rows, heads, kKeyDim] Absorbed: key_up q_nope, then the rotated q_rope.
  IndexQueries index_queries;  // Only with `queries`.
  LatentCache latent_cache;
  IndexPage* index_cache = nullptr;
  ContextShard shard;  // Only the keys that it holds are cached.
};

// scores[r, s] = key_scale[s] * sum over heads of weight * max(0, query . key[s]), for s <= position[r].
// Dead rows, and rows with at most `top_k` candidates, are skipped. A key that is not finite outranks all others, so
// that attention meets its token and the request fails.
struct ScoreKeysOp {
  Rows rows;
  IndexQueries queries;
  const IndexPage* cache = nullptr;
  PageTable page_table;
  int top_k = 0;
  float* scores = nullptr;  // [rows, stride]
  int stride = 0;           // A multiple of kPageTokens, above every position.
  int pass_rows = 0;        // Of the pass that these rows are a part of, if it has more. kMaxExactRows counts those.
  ContextShard shard;       // Only its keys are scored, and `s` and `stride` go by its numbers.
};

// Each rank's best keys for each row: [rows, ranks, scores and then positions, Stride()]. A list is in order of
// position, and is padded with a score of minus infinity at position -1.
struct KeyCandidates {
  int32_t* words = nullptr;
  int top_k = 0;
  int ranks = 1;

  WINNOW_PORTABLE int Stride() const { return RoundUp(top_k, 4); }
  WINNOW_PORTABLE int RankWords() const { return 2 * Stride(); }
  WINNOW_PORTABLE int32_t* Positions(int row, int rank) const {
    return words + (2 * (row * ranks + rank) + 1) * Stride();
  }
  WINNOW_PORTABLE float* Scores(int row, int rank) const {
    return reinterpret_cast<float*>(Positions(row, rank) - Stride());
  }
};

// Of a selection that may hold an unfinished pool besides its `top_k` keys.
WINNOW_PORTABLE int SelectionWidth(int top_k, int pool) { return pool > 1 ? top_k + pool : top_k; }

// The `top_k` positions up to a row's own with the largest scores, exactly: the lower position wins a tie, and -0
// equals +0. They are written in ascending order and padded with -1; a dead row gets only -1.
struct SelectKeysOp {
  Rows rows;
  const float* scores = nullptr;  // [rows, stride] Not read for the rows that ScoreKeysOp skips.
  int stride = 0;
  int top_k = 0;
  int32_t* selection = nullptr;  // [rows, Width()]
  ContextShard shard;            // It selects among this one's keys, by their numbers.
  KeyCandidates candidates;      // If set, it also lists them there. Keys that were not scored get a score of 0.
  // Only whole pools of so many positions compete, and those of an unfinished one are added. Not with a shard.
  int pool = 1;

  WINNOW_PORTABLE int Width() const { return SelectionWidth(top_k, pool); }
  // How many of a row's `length` positions compete.
  WINNOW_PORTABLE int Contenders(int length) const { return pool > 1 ? length - length % pool : shard.Count(length); }
  // Entry `i` after those that competed.
  WINNOW_PORTABLE int Tail(int length, int i) const {
    return pool > 1 && i < length % pool ? Contenders(length) + i : -1;
  }
};

// From all ranks' candidates, the keys that SelectKeysOp would choose without a shard.
struct MergeCandidatesOp {
  Rows rows;
  KeyCandidates candidates;
  ContextShard shard;
  int32_t* selection = nullptr;  // [rows, top_k] Those that the shard holds, as SelectKeysOp writes them.
  int32_t* whole = nullptr;      // [rows, top_k] If set, the positions of them all, rank after rank.
};

// Of a whole selection, the keys that a shard holds, by their numbers.
struct ShardSelectionOp {
  int rows = 0;
  const int32_t* whole = nullptr;  // [rows, top_k]
  int top_k = 0;
  ContextShard shard;
  int32_t* selection = nullptr;  // [rows, top_k]
};

// out[r, h] = value_up[h] (sum over the selection of softmax(scale * query . key) * latent). The sum is held as BF16.
// A row that selects nothing gets zeros. Positions come from the selection alone, so a draft can reuse one.
struct MlaOp {
  Rows rows;
  int heads = 0;
  const Bf16* queries = nullptr;       // [rows, heads, kKeyDim]
  const int32_t* selection = nullptr;  // [rows, top_k] As SelectKeysOp writes it.
  int top_k = 0;
  LatentCache cache;
  PageTable page_table;
  float scale = 0;
  Matrix value_up;      // heads x [value_dim, kLatentDim] The value half of kv_b_proj.
  Bf16* out = nullptr;  // [rows, heads * value_dim] Or if `value_up` is absent, the sums: [rows, heads, kLatentDim]

  // If set, log2 of each softmax's denominator (LSE), which is minus infinity for no keys. For up to kMaxExactRows
  // rows.
  float* log_totals = nullptr;   // [rows, heads]
  int context_ranks = 1;         // A row is expected to select about top_k over this many keys.
  bool follows_queries = false;  // The operation before it writes no selection, so the two may overlap.
};

// What is left of an MlaOp that had no `value_up`.
struct ValueUpOp {
  Rows rows;
  const Bf16* sums = nullptr;
  Matrix value_up;
  Bf16* out = nullptr;
};

}  // namespace winnow
