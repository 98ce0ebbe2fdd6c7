#pragma once

#include "device/cuda/kernels/quant/dequantizers.cuh"

// A unit's weights as the large-M kernels take them: each times its scale, and rounded to BF16.
namespace winnow::cuda {

__device__ inline Operands Rounded(const Operands& weights, bool /*bf16_scales*/) { return weights; }
__device__ inline Operands Rounded(const SplitOperands& weights, bool /*bf16_scales*/) { return weights.high; }

template <int kGroups>
__device__ inline Operands Rounded(const ScaledOperands<kGroups>& weights, bool bf16_scales) {
  const auto each = [&](auto times) {
    Operands out;
#pragma unroll
    for (int i = 0; i < kUnitCols / 16; ++i) {
      const uint4& codes = weights.codes.steps[i];
      const float2 scales = weights.scales[i / 2 % kGroups];
      out.steps[i] = {times(codes.x, scales.x), times(codes.y, scales.y), times(codes.z, scales.x),
                      times(codes.w, scales.y)};
    }
    return out;
  };
  if (bf16_scales) {
    return each([](uint32_t codes, float scale) { return MultiplyBf16(codes, PackBf16(scale, scale)); });
  }
  return each([](uint32_t codes, float scale) { return Bf16Factor(scale).Times(codes); });
}

template <typename Format>
__device__ inline Operands RoundedWeights(const Format& dequantizer, bool bf16_scales,
                                          const typename Format::Staged& staged) {
  auto weights = dequantizer.Decode(staged);
  if constexpr (requires { Format::kGroups; }) {  // Integers. See MissingFactor.
#pragma unroll
    for (float2& scales : weights.scales) scales = {scales.x / kIntegerStep, scales.y / kIntegerStep};
    return Rounded(weights, bf16_scales);
  } else {
    return Rounded(weights, /*bf16_scales=*/std::is_same_v<Format, Mxfp4Dequantizer>);
  }
}

// FP8's scales make up all of the 2^120 that its codes lack, unless they are too large for that.
__device__ inline Operands RoundedWeights(const Fp8Dequantizer& dequantizer, bool /*bf16_scales*/,
                                          const Fp8Dequantizer::Staged& staged) {
  ScaledOperands<1> weights = dequantizer.Decode(staged);
  float2& scales = weights.scales[0];
  float factor = MissingFactor(Dequantizer::kFp8);
  if (__builtin_expect(!__all_sync(kAllLanes, fmaxf(fabsf(scales.x), fabsf(scales.y)) <= 128 * kFp8RecordFactor),
                       false)) {
    weights.codes = Rounded(ScaledOperands<1>{weights.codes, {{factor, factor}}}, /*bf16_scales=*/true);
    factor = 1;
  }
  scales = {scales.x * factor, scales.y * factor};
  return Rounded(weights, /*bf16_scales=*/false);
}

}  // namespace winnow::cuda
