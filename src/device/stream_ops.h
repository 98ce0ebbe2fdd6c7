#pragma once

#include <cmath>
#include <cstdint>

#include "device/tensors.h"

// Manifold-constrained hyper-connections (mHC): kStreams residual streams, of which each sublayer reads a mix and to
// each of which it adds. They lie end to end in one Normed, whose weights are all 1.
namespace winnow {

inline constexpr int kStreams = 4;
inline constexpr int kStreamMixes = kStreams * (kStreams + 2);

// Turns the mixes that a GEMM makes of a row's streams into their weights.
struct StreamMixer {
  struct Update {
    float output[kStreams];
    float streams[kStreams][kStreams];  // [from][to]
  };

  const float* mixes = nullptr;  // [rows, kStreamMixes]
  const float* bias = nullptr;   // [kStreamMixes]
  const float* scale = nullptr;  // [3]
  int sinkhorn_iterations = 0;
  float epsilon = 0;

  // Without `mixes`, the streams count equally.
  WINNOW_PORTABLE float InputWeight(int row, int stream) const {
    return mixes != nullptr ? 1 / (1 + expf(-Logit(row, 0, stream))) + epsilon : 1.0F / kStreams;
  }

  // Sinkhorn's iteration makes the streams' matrix doubly stochastic.
  WINNOW_PORTABLE Update UpdateWeights(int row) const {
    Update update;
    auto& matrix = update.streams;
    for (int i = 0; i < kStreams; ++i) {
      update.output[i] = 2 / (1 + expf(-Logit(row, 1, i)));
      float peak = -INFINITY;
      float total = 0;
      for (int j = 0; j < kStreams; ++j) peak = fmaxf(peak, matrix[i][j] = Logit(row, 2, i * kStreams + j));
      for (float& weight : matrix[i]) total += weight = expf(weight - peak);
      for (float& weight : matrix[i]) weight = weight / total + epsilon;
    }
    for (int iteration = 0; iteration < sinkhorn_iterations; ++iteration) {
      if (iteration > 0) Normalize([&](int line, int i) -> float& { return matrix[line][i]; });
      Normalize([&](int line, int i) -> float& { return matrix[i][line]; });
    }
    return update;
  }

  WINNOW_PORTABLE float Logit(int row, int part, int i) const {
    const int at = part * kStreams + i;
    return mixes[int64_t{row} * kStreamMixes + at] * scale[part] + bias[at];
  }

  template <typename Entry>
  WINNOW_PORTABLE void Normalize(const Entry& entry) const {
    for (int line = 0; line < kStreams; ++line) {
      float total = epsilon;
      for (int i = 0; i < kStreams; ++i) total += entry(line, i);
      const float inverse = 1 / total;
      for (int i = 0; i < kStreams; ++i) entry(line, i) *= inverse;
    }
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
  StreamMixer mixer;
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
