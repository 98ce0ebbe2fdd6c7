#pragma once

#include <algorithm>
#include <numbers>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/kda/kda.h"

// What the stepwise and the chunked kernels share. A warp prepares and finishes a token with four channels in each
// lane.
namespace winnow::cuda {

static_assert(kKdaDim == 4 * kWarpSize && kConvTaps == 4);

// A thread of the stepwise kernel holds 8 keys of 4 values. More keys would cost more reads of shared memory, and fewer
// more shuffles.
inline constexpr int kKdaKeyLanes = 16;
inline constexpr int kKdaThreadKeys = kKdaDim / kKdaKeyLanes;
inline constexpr int kStepwiseKdaThreads = kKdaKeyLanes * kKdaDim / 4;

// A state lies in memory as those threads read it.
__device__ inline int KdaStateIndex(int key, int value) {
  const int thread = value / 4 * kKdaKeyLanes + key / 4 % kKdaKeyLanes;
  const int own_key = key / (4 * kKdaKeyLanes) * 4 + key % 4;
  return (own_key * kStepwiseKdaThreads + thread) * 4 + value % 4;
}

// The positions of a sequence's whole chunks. They end before the state must be stored for a later pass to rewind to.
struct KdaChunkRange {
  __device__ KdaChunkRange(const KdaOp::Span& span, int rewind)
      : begin(RoundUp(span.start, kKdaChunkTokens)), end((span.end - rewind) / kKdaChunkTokens * kKdaChunkTokens) {}

  __device__ bool IsEmpty() const { return end <= begin; }

  int begin;
  int end;
};

// The projections of the tokens before `position`, in the sequence that has that row. They are null before its start.
struct KdaPast {
  __device__ KdaPast(const KdaOp& op, int row, int position) {
#pragma unroll
    for (int i = 0; i < kConvTaps - 1; ++i) {
      const int earlier = position - (kConvTaps - 1) + i;
      lines[i] = earlier >= 0 ? op.recent.At(op.rows, row, earlier) : nullptr;
    }
  }

  const Bf16* lines[kConvTaps - 1];
};

// The convolution of a lane's channels in one part of the projections, with its SiLU.
class KdaConvolution {
 public:
  __device__ KdaConvolution(const KdaOp& op, int part, int head, const KdaPast& past) {
    const auto* weights = reinterpret_cast<const float4*>(op.convolutions[part]) + head * kKdaDim + 4 * Lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) taps_[i] = weights[i];
    const int column = op.Column(part, head);
#pragma unroll
    for (int i = 0; i < kConvTaps - 1; ++i) {
      past_[i] = past.lines[i] != nullptr ? Load4(past.lines[i] + column + 4 * Lane()) : float4{};
    }
  }

  __device__ float4 Next(float4 x) {
    const auto sum = [](float4 taps, float a, float b, float c, float d) {
      return Silu(fmaf(taps.w, d, fmaf(taps.z, c, fmaf(taps.y, b, taps.x * a))));
    };
    const float4 result = {
        sum(taps_[0], past_[0].x, past_[1].x, past_[2].x, x.x), sum(taps_[1], past_[0].y, past_[1].y, past_[2].y, x.y),
        sum(taps_[2], past_[0].z, past_[1].z, past_[2].z, x.z), sum(taps_[3], past_[0].w, past_[1].w, past_[2].w, x.w)};
    past_[0] = past_[1];
    past_[1] = past_[2];
    past_[2] = x;
    return result;
  }

 private:
  float4 taps_[4];
  float4 past_[kConvTaps - 1];
};

class KdaDecay {
 public:
  __device__ KdaDecay(const KdaOp& op, int head)
      : bias_(Load4(op.decay_bias + head * kKdaDim + 4 * Lane())),
        rate_(Exp2(op.log_rate[head] * std::numbers::log2e_v<float>)),
        least_(op.least_log_decay * std::numbers::log2e_v<float>) {}

  __device__ float4 Log2(float4 projection) const {
    return Map((projection + bias_) * rate_, [&](float x) { return least_ * Sigmoid(x); });
  }

 private:
  float4 bias_;
  float rate_;
  float least_;
};

__device__ inline float4 Exp2(float4 x) {
  return Map(x, [](float each) { return Exp2(each); });
}

__device__ inline float4 KdaUnitLength(float4 x) { return x * rsqrtf(WarpSquares(x) + KdaOp::kLengthEpsilon); }

// A lane's channels in the gates and in the output.
__device__ inline int64_t KdaOutputIndex(const KdaOp& op, int row, int head) {
  return (int64_t{row} * op.heads + head) * kKdaDim + 4 * Lane();
}

// `result` is from a query of unit length.
__device__ inline float4 KdaOutput(const KdaOp& op, float4 result, float4 gates) {
  const float scale = rsqrtf(WarpSquares(result) / kKdaDim + op.epsilon * kKdaDim);
  return result * scale * Load4(op.norm + 4 * Lane()) * Map(gates, [](float x) { return Sigmoid(x); });
}

// Blocks are [heads, shares of the rows]. The shares are a prime, so that chains of any length are spread evenly.
inline dim3 KdaSequenceBlocks(const KdaOp& op) {
  return dim3(op.heads, std::min(op.rows.count, op.rows.count <= kMaxExactRows ? 31 : 7));
}

// The whole block calls run(row) for each row of its share that starts a sequence.
template <typename Run>
__device__ inline void ForEachKdaSequence(const KdaOp& op, Run run) {
  const int shares = gridDim.y;
  for (int first = blockIdx.y; first < op.rows.count; first += kWarpSize * shares) {
    const int own = first + Lane() * shares;
    unsigned starts = __ballot_sync(kAllLanes, own < op.rows.count && op.StartsSequence(own));
    for (; starts != 0; starts &= starts - 1) run(first + (__ffs(starts) - 1) * shares);
  }
}

}  // namespace winnow::cuda
