#pragma once

#include <cstdint>

#include "device/tensors.h"

// Manifold-constrained hyper-connections (mHC): kStreams residual streams, of which each sublayer reads a mix and to
// each of which it adds. They lie end to end in one Normed, whose weights are all 1.
namespace winnow {

inline constexpr int kStreams = 4;
inline constexpr int kStreamMixes = kStreams * (kStreams + 2);
inline constexpr int kMixParts = 16;  // Their GEMM has so few outputs that it is split along its inputs.

// Turns the mixes that a GEMM makes of a row's streams into their weights. Each mix gives a logit, and
//   a sublayer's input takes sigmoid(logit) + epsilon of each stream,
//   each stream takes 2 sigmoid(logit) of its output, and
//   stream j takes entry [i][j] of stream i. Each row of that matrix starts as a softmax plus epsilon, and then
//   Sinkhorn's iteration divides columns and rows in turn by their sums plus epsilon, beginning and ending with
//   columns.
struct StreamMixer {
  enum Group : uint8_t { kInput, kOutput, kMatrix };

  const float* mixes = nullptr;  // [rows, kMixParts, kStreamMixes] To be summed over the parts.
  const float* bias = nullptr;   // [kStreamMixes]
  const float* scale = nullptr;  // For each Group.
  int sinkhorn_iterations = 0;
  float epsilon = 0;

  // `read` loads a float.
  template <typename Read>
  WINNOW_PORTABLE float Logit(int row, Group group, int i, const Read& read) const {
    const int mix = group * kStreams + i;
    float sum = 0;
    for (int part = 0; part < kMixParts; ++part)
      sum += read(mixes + (int64_t{row} * kMixParts + part) * kStreamMixes + mix);
    return sum * scale[group] + bias[mix];
  }
};

// streams[r] = source[index[r]], or zeros where the index is negative. A source as wide as one stream fills them all.
struct GatherStreamsOp {
  int rows = 0;
  const Bf16* source = nullptr;  // [.., source_width]
  int source_width = 0;
  const int32_t* index = nullptr;  // [rows] Null means 0, 1, 2...
  Normed streams;
};

// A sublayer's input: the weighted sum of the streams, rounded to BF16 and normed. The residual of `out` becomes 0, so
// that the sublayer leaves only its own output there.
struct CollapseStreamsOp {
  Rows rows;
  Normed streams;
  StreamMixer mixer;  // Without `mixes`, the sum is the mean.
  Hidden out;
  const float* norm = nullptr;
};

// Each stream becomes a weighted sum of them all and of a sublayer's output.
struct UpdateStreamsOp {
  Rows rows;
  Normed streams;
  StreamMixer mixer;             // As the CollapseStreamsOp before it had it.
  const Bf16* output = nullptr;  // [rows, streams.width / kStreams]
};

}  // namespace winnow
