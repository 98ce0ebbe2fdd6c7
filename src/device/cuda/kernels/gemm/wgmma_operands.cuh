#pragma once

#include "device/cuda/kernels/common/ptx_sm90.cuh"
#include "device/cuda/kernels/gemm/common.cuh"

// A dequantizer's operands in a warpgroup's wgmma, in which each warp has a tile and all share the rows.
namespace winnow::cuda {

#if WINNOW_HOPPER

// Starts `steps` of a unit's MMAs. They add to `sums` if `add`.
template <int kSums>
__device__ inline void StartWgmma(const Operands& weights, SharedOperand x, float (&sums)[kSums], bool add,
                                  int first_step = 0, int steps = 4) {
  FenceWgmma();
#pragma unroll
  for (int i = first_step; i < first_step + steps; ++i) {
    WarpgroupMma(sums, weights.steps[i], x + i * 32, add || i > first_step);
  }
  CommitWgmma();
}

template <int kSums>
__device__ inline void AddScaled(const float (&unscaled)[kSums], float2 scales, float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = fmaf(unscaled[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
}

// These three do for a warpgroup what the operands' MultiplyAdd does for a warp, to the same bits.
template <int kSums>
__device__ inline void MultiplyAdd(const Operands& weights, SharedOperand x, float (&sums)[kSums]) {
  PinSums(sums);
  StartWgmma(weights, x, sums, /*add=*/true);
  WaitWgmma(sums);
}

template <int kSums>
__device__ inline void MultiplyAdd(const SplitOperands& weights, SharedOperand x, float (&sums)[kSums]) {
  PinSums(sums);
  StartWgmma(weights.low, x, sums, /*add=*/true);
  StartWgmma(weights.high, x, sums, /*add=*/true);
  WaitWgmma(sums);
}

template <int kGroups, int kSums>
__device__ inline void MultiplyAdd(const ScaledOperands<kGroups>& weights, SharedOperand x, float (&sums)[kSums]) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    float unscaled[kSums];
    StartWgmma(weights.codes, x, unscaled, /*add=*/false, 2 * group, 4 / kGroups);
    WaitWgmma(unscaled);
    AddScaled(unscaled, weights.scales[group], sums);
  }
}

// The same for the one or two `units` that decode(i) gives, whose rows follow one another. Two that have the same
// scales may be scaled `together`, which changes the bits.
template <int kSums, typename Decode>
__device__ inline void MultiplyAddPair(Decode decode, int units, bool together, SharedOperand x, float (&sums)[kSums]) {
  constexpr bool kHasRoom = kSums <= 24;  // For the second unit's operands beside the first's.
  float unscaled[kSums];
  const ScaledOperands<1> first = decode(0);
  StartWgmma(first.codes, x, unscaled, /*add=*/false);
  ScaledOperands<1> second;
  if constexpr (kHasRoom) second = decode(1);
  WaitWgmma(unscaled);
  if (!together) AddScaled(unscaled, first.scales[0], sums);
  if (units < 2) return;
  if constexpr (!kHasRoom) second = decode(1);
  StartWgmma(second.codes, x + 2 * kSums * int{sizeof(Line)}, unscaled, together);
  WaitWgmma(unscaled);
  AddScaled(unscaled, second.scales[0], sums);
}

#endif

}  // namespace winnow::cuda
