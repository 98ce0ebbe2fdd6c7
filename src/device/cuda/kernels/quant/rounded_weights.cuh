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

// FP8 takes the most instructions, so it saves a sixth: its scales make up the 2^120 that WidenFp8 would, unless they
// are too large for that.
__device__ inline Operands RoundedWeights(const Fp8Dequantizer& /*dequantizer*/, bool /*bf16_scales*/,
                                          const Fp8Dequantizer::Staged& staged) {
  const float2 scales = *reinterpret_cast<const float2*>(staged.record);
  ScaledOperands<1> weights = {.scales = {{scales.x * 0x1p120F, scales.y * 0x1p120F}}};
#pragma unroll
  for (int i = 0; i < kLaneOctets; ++i) {
    const uint32_t* words = staged.words + 2 * i;
    weights.codes.Set(i, {PlaceFp8<0>(words[0]), PlaceFp8<1>(words[0]), PlaceFp8<0>(words[1]), PlaceFp8<1>(words[1])});
  }
  if (__builtin_expect(!__all_sync(kAllLanes, fmaxf(fabsf(scales.x), fabsf(scales.y)) <= 128), false)) {
    constexpr float2 kRest = {0x1p120F, 0x1p120F};
    weights = {Rounded(ScaledOperands<1>{weights.codes, {kRest}}, /*bf16_scales=*/true), {scales}};
  }
  return Rounded(weights, /*bf16_scales=*/false);
}

}  // namespace winnow::cuda
