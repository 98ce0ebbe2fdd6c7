#pragma once

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/matrix_layout.h"

// Eight codes in one, two or four words, and their exact values as four pairs of BF16. Their bits are placed so that
// widening them takes the fewest instructions, none of which Ampere lacks.
namespace winnow::cuda {

// A BF16 number in both halves of a word.
constexpr uint32_t Twice(uint32_t bits) { return bits * 0x10001U; }
constexpr uint32_t PowerOfTwo(int exponent) { return Twice((127 + exponent) << 7); }

__device__ inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) { return FmaBf16(a, b, Twice(0x8000)); }
__device__ inline uint32_t SubtractBf16(uint32_t a, uint32_t b) { return FmaBf16(b, Twice(0xBF80), a); }

__device__ inline uint4 MultiplyBf16(uint4 a, uint4 b) {
  return {MultiplyBf16(a.x, b.x), MultiplyBf16(a.y, b.y), MultiplyBf16(a.z, b.z), MultiplyBf16(a.w, b.w)};
}

__device__ inline uint4 MultiplyBf16(uint4 a, uint32_t b) { return MultiplyBf16(a, uint4{b, b, b, b}); }

__device__ inline uint4 SubtractBf16(uint4 a, uint4 b) {
  return {SubtractBf16(a.x, b.x), SubtractBf16(a.y, b.y), SubtractBf16(a.z, b.z), SubtractBf16(a.w, b.w)};
}

// A factor in two terms, which is enough for a product that is rounded to one. Rounding the factor itself would put the
// same error into all of its products.
class Bf16Factor {
 public:
  __device__ explicit Bf16Factor(float factor) : high_(PackBf16(factor, factor)) {
    const float rest = factor - UnpackBf16(high_).y;
    low_ = PackBf16(rest, rest);
  }

  __device__ uint32_t Times(uint32_t pair) const { return FmaBf16(pair, high_, MultiplyBf16(pair, low_)); }

 private:
  uint32_t high_;
  uint32_t low_;
};

// Two of a word's four FP8 codes. Each byte is sign-extended and shifted into place, which leaves its exponent 120 too
// low.
template <int kPair>
__device__ inline uint32_t PlaceFp8(uint32_t codes) {
  return PermuteBytes(codes, 0, kPair == 0 ? 0x9180 : 0xB3A2) << 4 & Twice(0x87F0);
}

// One multiplication mends that, subnormals included.
template <int kPair>
__device__ inline uint32_t WidenFp8(uint32_t codes) {
  return MultiplyBf16(PlaceFp8<kPair>(codes), PowerOfTwo(120));
}

__device__ inline uint4 WidenFp8(uint32_t first, uint32_t second) {
  return {WidenFp8<0>(first), WidenFp8<1>(first), WidenFp8<0>(second), WidenFp8<1>(second)};
}

// Widens FP8 and multiplies it by an Fp8Scale. If the scale is small enough to absorb 2^120, that is one
// multiplication.
template <bool kSmallScales>
struct Fp8Widener {
  // For scales in BF16: a pair, or an octet of them.
  __device__ auto Factors(auto scales) const { return kSmallScales ? MultiplyBf16(scales, PowerOfTwo(120)) : scales; }
  __device__ uint32_t Factors(float scale) const { return RepeatHalf(Factors(__float_as_uint(scale)), true); }

  __device__ uint4 operator()(uint32_t first, uint32_t second, auto factors) const {
    const uint4 placed = {PlaceFp8<0>(first), PlaceFp8<1>(first), PlaceFp8<0>(second), PlaceFp8<1>(second)};
    return MultiplyBf16(kSmallScales ? placed : WidenFp8(first, second), factors);
  }
};

// Calls `body` with the one that serves. A whole warp calls this, and its lanes' `largest_scale`s bound all that it
// uses.
__device__ __forceinline__ void WithFp8Widener(float largest_scale, auto body) {
  __all_sync(kAllLanes, largest_scale <= 0x1p7F) ? body(Fp8Widener<true>{}) : body(Fp8Widener<false>{});
}

// BF16's first 256 bit patterns are evenly spaced from zero, 2^-133 apart. So one FMA turns a small integer into its
// difference from a zero point, though only times kIntegerStep: no BF16 factor is large enough to make up the rest.
inline constexpr float kIntegerStep = 1.0F / 64;

// What the two functions below add, for the zero point in each half of a word.
__device__ inline uint32_t IntegerOffsets(uint32_t zero_points) {
  return MultiplyBf16(zero_points, PowerOfTwo(127) | Twice(0x8000));
}

// The same for the middle of the codes' range.
template <int kBits>
inline constexpr uint32_t kDefaultOffsets = PowerOfTwo(kBits - 7) | Twice(0x8000);

__device__ inline uint4 WidenInt8(uint32_t first, uint32_t second, uint32_t offset) {
  const auto pair = [&](uint32_t codes, uint32_t bytes) {
    return FmaBf16(PermuteBytes(codes, 0, bytes), PowerOfTwo(127), offset);
  };
  return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
}

__device__ inline uint4 WidenInt4(uint32_t codes, uint32_t offset) {
  const auto low = [&](uint32_t bytes) { return FmaBf16(bytes & Twice(0xF), PowerOfTwo(127), offset); };
  const auto high = [&](uint32_t bytes) { return FmaBf16(bytes & Twice(0xF0), PowerOfTwo(123), offset); };
  return {low(codes), high(codes), low(codes >> 8), high(codes >> 8)};
}

// An FP4 code is a BF16 number times 2^126 if its sign is at bit 15 and the rest at bits 8 to 6. The first three codes
// of each half are one shift away from there, and the fourth fills the gaps. This gives them over 2^126, and times
// one of the two `factors` for each four.
__device__ inline uint4 WidenFp4(uint32_t codes, uint32_t factors) {
  const uint32_t first = RepeatHalf(factors, false);
  const uint32_t second = RepeatHalf(factors, true);
  constexpr uint32_t kInPlace = Twice(0x81C0);
  const uint32_t last =
      MaskAndSet(codes << 1, Twice(0x8000), MaskAndSet(codes >> 5, Twice(0x100), codes >> 4 & Twice(0xC0)));
  return {MultiplyBf16(codes & kInPlace, first), MultiplyBf16(codes << 3 & kInPlace, first),
          MultiplyBf16(codes << 6 & kInPlace, second), MultiplyBf16(last, second)};
}

// An octet of FP4 as an Encoding has it.
__device__ inline uint32_t UnpackFp4(uint32_t codes) {
  const auto pair = [&](int i) { return (codes >> (12 - 3 * i) & Twice(8)) | (codes >> (6 - 3 * i) & Twice(7)); };
  const uint32_t last = (codes >> 11 & Twice(12)) | (codes >> 10 & Twice(3));
  const auto byte = [](uint32_t halves) { return (halves | halves >> 12) & 0xFF; };
  return byte(pair(0)) | byte(pair(1)) << 8 | byte(pair(2)) << 16 | byte(last) << 24;
}

// One word of the octet that the functions above take apart, from its codes as an Encoding has them.
__device__ inline uint32_t PackWord(WeightFormat format, const uint32_t (&codes)[kOctet], int word) {
  if (BitsPerWeight(format) == 16) return codes[2 * word] | codes[2 * word + 1] << 16;
  const uint32_t* four = codes + word % 2 * 4;
  if (BitsPerWeight(format) == 8) return four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24;
  uint32_t packed = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t code = codes[i];
    const int pair = i / 2;
    const uint32_t fp4 =
        pair < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> 3 * pair : (code & 12) << 11 | (code & 3) << 10;
    packed |= (format == WeightFormat::kFp4 ? fp4 : code << 4 * pair) << 16 * (i % 2);
  }
  return packed;
}

}  // namespace winnow::cuda
