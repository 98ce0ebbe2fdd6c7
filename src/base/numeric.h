#pragma once

#include <bit>
#include <cstdint>

// Marks code that the CPU and the GPU kernels share.
#ifdef __CUDACC__
#define WINNOW_PORTABLE __host__ __device__ inline
#else
#define WINNOW_PORTABLE inline
#endif

namespace winnow {

template <typename T>
WINNOW_PORTABLE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
WINNOW_PORTABLE constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The upper half of a float.
struct Bf16 {
  uint16_t bits;
};

// IEEE half precision.
struct F16 {
  uint16_t bits;
};

// FP4 E2M1, in the low nibble: a sign, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
struct Fp4 {
  uint8_t bits;
};

// Nibble i is twice the magnitude of FP4 code i.
inline constexpr uint32_t kDoubledFp4 = 0xC8643210;

// FP8 E4M3: no infinity, largest value 448, and NaN at 0x7F and 0xFF.
struct Fp8 {
  uint8_t bits;
};

inline constexpr float kFp8Max = 448.0F;

// The scale of the MX formats: a float's exponent alone, so that the least counts as zero.
struct E8m0 {
  uint8_t bits;
};

WINNOW_PORTABLE float ToFloat(E8m0 value) { return std::bit_cast<float>(uint32_t{value.bits} << 23); }

WINNOW_PORTABLE float ToFloat(Bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

WINNOW_PORTABLE float ToFloat(F16 value) {
  const uint32_t magnitude = value.bits & 0x7FFFU;
  const uint32_t rebias = magnitude < 0x7C00 ? 112U << 23 : 224U << 23;
  const float result =
      magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F : std::bit_cast<float>((magnitude << 13) + rebias);
  return (value.bits & 0x8000) != 0 ? -result : result;
}

WINNOW_PORTABLE float ToFloat(Fp4 value) {
  return static_cast<float>(kDoubledFp4 >> 4 * (value.bits & 7) & 0xF) * ((value.bits & 8) != 0 ? -0.5F : 0.5F);
}

WINNOW_PORTABLE float ToFloat(Fp8 value) {
  const uint32_t magnitude = value.bits & 0x7FU;
  if (magnitude == 0x7F) return std::bit_cast<float>(0x7FC00000U);
  const float result =
      magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : std::bit_cast<float>((magnitude << 20) + (120U << 23));
  return (value.bits & 0x80) != 0 ? -result : result;
}

// Rounds to nearest even.
WINNOW_PORTABLE Bf16 ToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return {0x7FFF};
  return {static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16)};
}

// Rounds a finite value of at most 65504 to nearest even.
WINNOW_PORTABLE F16 ToF16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  const auto magnitude = std::bit_cast<float>(bits);
  const uint32_t code =
      magnitude < 0x1p-14F ? std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7FFU  // The sum's last place is worth 2^-24.
                           : (bits - (112U << 23) + 0xFFFU + ((bits >> 13) & 1U)) >> 13;
  return {static_cast<uint16_t>(sign | code)};
}

// Clamps to +-448, then rounds to nearest even.
WINNOW_PORTABLE Fp8 ToFp8(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80U;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
  const auto magnitude = std::bit_cast<float>(bits);
  uint32_t code = 0x7E;
  if (bits > 0x7F800000U) {
    code = 0x7F;
  } else if (magnitude < 0x1p-6F) {
    code = std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 0xFU;  // The sum's last place is worth 2^-9.
  } else if (magnitude < kFp8Max) {
    code = (bits - (120U << 23) + 0x7FFFFU + ((bits >> 20) & 1U)) >> 20;
  }
  return {static_cast<uint8_t>(sign | code)};
}

// Maps floats to integers of the same order, with -0 equal to +0.
WINNOW_PORTABLE uint32_t OrderedKey(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

}  // namespace winnow
