#pragma once

#include <cmath>

#include "device/cuda/kernels/common/ptx.cuh"

// What MLA and GQA share.
namespace winnow::cuda {

// RoPE's rotation of one pair at one position.
struct Rotation {
  float sine;
  float cosine;

  __device__ Rotation(double frequency, int position) {
    const double turns = position * frequency * (0.5 * M_1_PI);
    sincospif(static_cast<float>(2 * (turns - rint(turns))), &sine, &cosine);
  }

  __device__ float2 operator()(float u, float v) const { return {u * cosine - v * sine, v * cosine + u * sine}; }
};

// The softmax of the splits so far.
struct SoftmaxCombiner {
  float peak = -INFINITY;
  float total = 0;

  // Takes in a split, and returns the factors of the sums so far and of the split's.
  __device__ float2 Add(float2 norm) {
    const float new_peak = fmaxf(peak, norm.x);
    const float2 factors = {Exp2(peak - new_peak), Exp2(norm.x - new_peak)};
    peak = new_peak;
    total = Apply(factors, total, norm.y);
    return factors;
  }

  __device__ static float Apply(float2 factors, float so_far, float split) {
    return fmaf(so_far, factors.x, split * factors.y);
  }

  __device__ static float4 Apply(float2 factors, float4 so_far, float4 split) {
    return {Apply(factors, so_far.x, split.x), Apply(factors, so_far.y, split.y), Apply(factors, so_far.z, split.z),
            Apply(factors, so_far.w, split.w)};
  }

  __device__ float Inverse() const { return total == 0 ? 0 : 1 / total; }
  __device__ float LogTotal() const { return peak + log2f(total); }
};

}  // namespace winnow::cuda
