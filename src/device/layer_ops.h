#pragma once

#include <cstdint>

#include "device/tensors.h"

// The operations of a forward pass. Products take BF16 inputs and sum in FP32. On one device, a row's result is the
// same bit for bit whatever the other rows are, up to kMaxExactRows of them.
namespace winnow {

// out[r] = source[index[r]], or zeros where the index is negative: an embedding, a stage's input, or a choice of rows.
struct GatherOp {
  int rows = 0;
  const Bf16* source = nullptr;    // [.., width] It must not overlap `out`.
  const int32_t* index = nullptr;  // [rows] Null means 0, 1, 2...
  Hidden out;
  const float* next_norm = nullptr;  // [width]
};

// The MTP layer's input: out[r] = [RMS(embedding[token[r]]; embedding_norm) | RMS(state[r]; state_norm)].
struct JoinDraftInputOp {
  Rows rows;
  const Bf16* embedding = nullptr;  // [vocabulary, width]
  const float* embedding_norm = nullptr;
  Normed state;  // Its normed value is the state, or without `squares` its values are. Its epsilon serves both norms.
  const float* state_norm = nullptr;
  Bf16* out = nullptr;                // [rows, 2 * width]
  bool state_first = false;           // Swaps the halves.
  bool zero_first_embedding = false;  // At position 0.
};

// out = W x, or out += W x.
struct ProjectOp {
  int rows = 0;
  const Bf16* x = nullptr;  // [rows, Stride()]
  Matrix weights;
  bool add = true;
  Hidden out;
  const float* next_norm = nullptr;
  int stride = 0;  // 0 means weights.cols.

  int Stride() const { return stride > 0 ? stride : weights.shape.cols; }
};

struct AttentionWeights {
  int heads = 0;
  Matrix q_a;  // [q_rank, hidden]
  const float* q_a_norm = nullptr;
  Matrix q_b;   // [heads * (nope + kRopeDim), q_rank]
  Matrix kv_a;  // [kKeyDim, hidden]
  const float* kv_a_norm = nullptr;
  Matrix key_up;  // heads x [kLatentDim, nope] The key half of kv_b_proj, transposed.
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
struct PrepareAttentionOp {
  Rows rows;
  Normed x;  // Its epsilon serves the latent norms too.
  AttentionWeights attention;
  IndexerWeights indexer;
  Rope rope;        // Turns the last kRopeDim values of each query and key.
  Rope index_rope;  // Turns the first kRopeDim values of each indexer query and key.
  PageTable page_table;

  Bf16* queries = nullptr;     // [rows, heads, kKeyDim] Absorbed: key_up q_nope, then the rotated q_rope.
  IndexQueries index_queries;  // Only with `queries`.
  LatentCache latent_cache;
  IndexPage* index_cache = nullptr;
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
};

// The `top_k` positions up to a row's own with the largest scores, exactly: the lower position wins a tie, and -0
// equals +0. They are written in ascending order and padded with -1; a dead row gets only -1.
struct SelectKeysOp {
  Rows rows;
  const float* scores = nullptr;  // [rows, stride] Not read for the rows that ScoreKeysOp skips.
  int stride = 0;
  int top_k = 0;
  int32_t* selection = nullptr;  // [rows, top_k]
};

// out[r, h] = value_up[h] (sum over the selection of softmax(scale * query . key) * latent). The sum is held as BF16.
// A row that selects nothing gets zeros. Positions come from the selection alone, so a draft can reuse one.
struct AttendOp {
  Rows rows;
  const Bf16* queries = nullptr;       // [rows, heads, kKeyDim]
  const int32_t* selection = nullptr;  // [rows, top_k] As SelectKeysOp writes it.
  int top_k = 0;
  LatentCache cache;
  PageTable page_table;
  float scale = 0;
  Matrix value_up;      // heads x [value_dim, kLatentDim] The value half of kv_b_proj.
  Bf16* out = nullptr;  // [rows, heads * value_dim]
};

// down(silu(gate x) * up x), with the inner product held as BF16.
struct MlpWeights {
  Matrix gate_up;  // Gated, [2 * width, hidden]
  Matrix down;     // [hidden, width]
};

// Sigmoid routing in FP32. The experts with the largest score + bias are chosen, the lower index winning a tie.
// With groups, the experts are split into that many equal runs, of at least two each. A group scores the sum of its two
// largest score + bias, and the lower group wins a tie. Only the experts of the best `groups_per_token` can be chosen,
// whatever the sign of their score + bias; there are at least `experts_per_token` of them.
struct Router {
  Matrix gate;                  // [experts, hidden]
  const float* bias = nullptr;  // [experts]
  int experts_per_token = 0;
  bool normalize = true;  // Divides the chosen scores by their sum + 1e-20.
  float scale = 1;
  int groups = 1;  // At most kMaxExpertGroups.
  int groups_per_token = 1;
};

// hidden += shared(x) + sum over the chosen experts of weight * expert(x), where x is hidden.normed.
// A dense layer has only `shared`. A sparse one may lack it, and holds each expert's output, shared or not, as BF16.
struct FeedForwardOp {
  Rows rows;
  MlpWeights shared;
  Router router;
  MlpWeights experts;
  Hidden hidden;
  const float* next_norm = nullptr;
  int32_t* chosen = nullptr;  // [rows, experts_per_token] Sparse layers write it, best first; -1 in dead rows.
  Bf16* partial = nullptr;    // [rows, hidden] If set, it gets the sum, and `hidden` stays as it is.

  bool Adds() const { return partial == nullptr; }
  Hidden Out() const { return Adds() ? hidden : Hidden::Partial(partial, hidden.normed.width); }
};

// logits[i] = head x[index[i]]
struct LogitsOp {
  int count = 0;
  Normed x;
  const int32_t* index = nullptr;  // [count] Valid rows of x. Null means 0, 1, 2...
  Matrix head;
  float* logits = nullptr;  // [count, Stride()]
  int stride = 0;           // 0 means head.rows.

  int Stride() const { return stride > 0 ? stride : head.shape.rows; }
};

}  // namespace winnow
