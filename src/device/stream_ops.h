#pragma once

#include <cstdint>

#include "device/tensors.h"

// Manifold-constrained hyper-connections (mHC): kStreams residual streams, of which each sublayer reads a mix and to
// each of which it adds. An operation that writes the streams also runs the next sublayer's GEMM on them, as a Hidden
// gets the next one's norm.
namespace winnow {

inline constexpr int kStreams = 4;
inline constexpr int kStreamMixes = kStreams * (kStreams + 2);

struct Streams {
  static constexpr int kPartColumns = 256;        // The GEMM has so few outputs that it may be split along its inputs.
  static constexpr int kSums = kStreamMixes + 1;  // Its outputs, and then the sum of the streams' squares.

  Bf16* values = nullptr;  // [rows, kStreams, width]
  int width = 0;           // A multiple of kPartColumns.
  float norm_epsilon = 0;
  // These two only pass between the operations below.
  float* sums = nullptr;    // [rows, Parts(), kSums]
  float* logits = nullptr;  // [rows, kStreamMixes]

  WINNOW_PORTABLE int Parts() const { return width / kPartColumns; }
  WINNOW_PORTABLE Bf16* Stream(int row, int stream) const {
    return values + (int64_t{row} * kStreams + stream) * width;
  }
  WINNOW_PORTABLE float* Sums(int row, int part) const { return sums + (int64_t{row} * Parts() + part) * kSums; }
  WINNOW_PORTABLE float* Logits(int row) const { return logits + int64_t{row} * kStreamMixes; }
};

// One sublayer's weights. Its logits are scale * (mix RMS(all of a row's streams)) + bias, and
//   its input takes sigmoid(logit) + epsilon of each stream,
//   each stream takes 2 sigmoid(logit) of its output, and
//   stream j takes entry [i][j] of stream i. Each row of that matrix starts as a softmax plus epsilon, and then
//   Sinkhorn's iteration divides columns and rows in turn by their sums plus epsilon, beginning and ending with
//   columns.
struct StreamMixer {
  // Where each group of logits starts.
  static constexpr int kInput = 0;
  static constexpr int kOutput = kStreams;
  static constexpr int kMatrix = 2 * kStreams;

  const Bf16* mix = nullptr;     // [kStreamMixes, kStreams, width]
  const float* bias = nullptr;   // [kStreamMixes]
  const float* scale = nullptr;  // For each group.
  int sinkhorn_iterations = 0;
  float epsilon = 0;

  WINNOW_PORTABLE float Scale(int logit) const { return scale[logit < kMatrix ? logit / kStreams : 2]; }
};

// streams[r] = source[index[r]], or zeros where the index is negative. A source as wide as one stream fills them all.
struct GatherStreamsOp {
  int rows = 0;
  const Bf16* source = nullptr;  // [.., source_width]
  int source_width = 0;
  const int32_t* index = nullptr;  // [rows] Null means 0, 1, 2...
  Streams streams;
  const Bf16* next_mix = nullptr;
};

// A sublayer's input: the weighted sum of the streams, rounded to BF16 and normed. The residual of `out` becomes 0, so
// that the sublayer leaves only its own output there.
struct CollapseStreamsOp {
  Rows rows;
  Streams streams;
  StreamMixer mixer;  // Its `mix` was the last `next_mix`. Without one, the sum is the mean.
  Hidden out;
  const float* norm = nullptr;
};

// Each stream becomes a weighted sum of them all and of a sublayer's output.
struct UpdateStreamsOp {
  Rows rows;
  Streams streams;
  StreamMixer mixer;               // As the CollapseStreamsOp before it had it.
  const Bf16* output = nullptr;    // [rows, streams.width]
  const Bf16* next_mix = nullptr;  // Null if no sublayer follows.
};

}  // namespace winnow
