#pragma once

#include <cstdint>

#include "device/tensors.h"

// Operations that carry something from token to token of a sequence, outside the paged cache. A pass may start up to
// `rewind` positions before the furthest that its sequence has reached, as it does after rejected drafts, and the rows
// that it replaces then leave no trace. A pass that starts at position 0 needs nothing of its slot's past.
namespace winnow {

inline constexpr int kKdaDim = 128;
inline constexpr int kConvTaps = 4;
inline constexpr int kIndexPool = 4;

// The inputs of a pass's rows, and those of the tokens just before them, which each sequence keeps in a ring buffer.
struct RecentRows {
  static constexpr int kLookBack = 3;  // An operation reads so many tokens before a row.
  static_assert(kConvTaps <= kLookBack + 1 && kIndexPool <= kLookBack + 1);

  Bf16* pass = nullptr;   // [rows, width]
  Bf16* rings = nullptr;  // [slots, RingLength(), width]
  int width = 0;          // A multiple of kColumnStep.
  int rewind = 0;

  WINNOW_PORTABLE int RingLength() const { return rewind + kLookBack; }
  WINNOW_PORTABLE Bf16* Kept(int slot, int position) const {
    return rings + (int64_t{slot} * RingLength() + position % RingLength()) * width;
  }

  // At a position of the sequence that `row` belongs to.
  WINNOW_PORTABLE const Bf16* At(const Rows& rows, int row, int position) const {
    const int slot = rows.slot[row];
    const int other = row + position - rows.position[row];
    return other >= 0 && rows.slot[other] == slot ? pass + int64_t{other} * width : Kept(slot, position);
  }
};

// Puts each sequence's last rows in its ring, once they have been used.
struct KeepRowsOp {
  Rows rows;
  RecentRows recent;

  WINNOW_PORTABLE bool Keeps(int row) const {
    const int later = row + recent.RingLength();
    return rows.slot[row] >= 0 && (later >= rows.count || rows.slot[later] != rows.slot[row]);
  }
};

// Kimi Delta Attention. For each token and head, in FP32:
//   q, k, v = silu(the causal convolution of their projections), with q and k of unit length and q times kKdaDim^-0.5
//   S = diag(exp(least_log_decay * sigmoid(exp(log_rate) * (decay + decay_bias)))) S
//   S += k (sigmoid(beta) (v - S' k))'
//   out = RMS(S' q; norm) * sigmoid(gate)
//
// A state cannot be rewound. So the one that is stored lags `rewind` tokens behind, and a pass first replays the tokens
// between it and its first row. A token's result is the same however a sequence is divided into passes, on a
// GPU into those of up to kMaxExactRows rows.
//
// A row that ends a page can leave a snapshot in another slot. A copy of that slot can start a pass at the next token.
struct KdaOp {
  enum Part : uint8_t { kQuery, kKey, kValue, kDecay, kBeta };  // Of a line of `recent`.
  static constexpr float kLengthEpsilon = 1e-6F;

  // One sequence's work on one head.
  struct Span {
    int first;   // The stored state has the tokens before this position.
    int start;   // Of the pass's rows.
    int commit;  // The state is to be stored again before this one.
    int end;
  };

  Rows rows;
  int heads = 0;
  int first_head = 0;  // kBeta has a value for every head of the model, and the other parts only those of `heads`.
  RecentRows recent;
  const Bf16* gates = nullptr;        // [rows, heads, kKdaDim]
  const float* convolutions[3] = {};  // [heads, kKdaDim, kConvTaps] The last tap takes the token itself.
  const float* decay_bias = nullptr;  // [heads, kKdaDim]
  const float* log_rate = nullptr;    // [heads]
  float least_log_decay = 0;
  const float* norm = nullptr;  // [kKdaDim]
  float epsilon = 0;
  float* states = nullptr;             // [slots, heads, kKdaDim * kKdaDim] In an order of the device's own.
  int32_t* committed = nullptr;        // [slots, CommittedStride()] The tokens in each head's state.
  const int32_t* snapshots = nullptr;  // [rows] Slots, or -1. It may be null, and counts only where a row ends a page.
  Bf16* out = nullptr;                 // [rows, heads, kKdaDim]

  WINNOW_PORTABLE int Column(int part, int head) const {
    return part == kBeta ? kBeta * heads * kKdaDim + first_head + head : (part * heads + head) * kKdaDim;
  }

  WINNOW_PORTABLE int CommittedStride() const { return RoundUp(heads, 4); }  // As a CacheArray needs.
  WINNOW_PORTABLE int32_t& Committed(int slot, int head) const { return committed[slot * CommittedStride() + head]; }
  WINNOW_PORTABLE float* State(int slot, int head) const {
    return states + (int64_t{slot} * heads + head) * kKdaDim * kKdaDim;
  }

  // The slot for a snapshot after the row at `position`, or -1.
  WINNOW_PORTABLE int SnapshotSlot(int row, int position) const {
    return (position + 1) % kPageTokens == 0 && snapshots != nullptr ? snapshots[row] : -1;
  }

  // Writes all of that snapshot but its state. So many `threads` share the work.
  WINNOW_PORTABLE void CompleteSnapshot(int row, int head, int thread, int threads) const {
    constexpr int kTokenValues = kDecay * kKdaDim;  // The parts that are convolved.
    const int last = rows.position[row];
    for (int i = thread; i < RecentRows::kLookBack * kTokenValues; i += threads) {
      const int position = last - i / kTokenValues;
      const int column = Column(i % kTokenValues / kKdaDim, head) + i % kKdaDim;
      recent.Kept(snapshots[row], position)[column] = recent.At(rows, row, position)[column];
    }
    if (thread == 0) Committed(snapshots[row], head) = last + 1;
  }

  WINNOW_PORTABLE bool StartsSequence(int row) const {
    return rows.slot[row] >= 0 && (row == 0 || rows.slot[row - 1] != rows.slot[row]);
  }

  // For a row that starts a sequence's rows.
  WINNOW_PORTABLE Span SpanOf(int row, int head) const {
    const auto larger = [](int a, int b) { return a > b ? a : b; };
    const int slot = rows.slot[row];
    int last = row;
    for (int past = rows.count; past - last > 1;) {
      const int middle = (last + past) / 2;
      (rows.slot[middle] == slot ? last : past) = middle;
    }
    const int start = rows.position[row];
    const int end = start + last - row + 1;
    const int stored = Committed(slot, head);  // An earlier sequence's, if this one starts here.
    const int first = larger(stored < start ? stored : start, larger(start - recent.rewind, 0));
    return {first, start, larger(first, end - recent.rewind), end};
  }
};

// Caches the indexer key of each pool of kIndexPool tokens that a row completes. Each channel is the sum of the tokens'
// normed keys, weighted by the softmax of their gate + position_bias. Every token of the pool gets that key.
struct PoolIndexKeysOp {
  Rows rows;
  RecentRows recent;                     // A line has the key before its LayerNorm, and then the gate.
  const float* k_norm = nullptr;         // [kIndexDim]
  const float* k_norm_bias = nullptr;    // [kIndexDim]
  const float* position_bias = nullptr;  // [kIndexPool, kIndexDim]
  PageTable page_table;
  IndexPage* cache = nullptr;

  WINNOW_PORTABLE bool CompletesPool(int row) const {
    return rows.slot[row] >= 0 && rows.position[row] % kIndexPool == kIndexPool - 1;
  }
};

}  // namespace winnow
