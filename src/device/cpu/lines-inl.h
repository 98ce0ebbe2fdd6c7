// A line is one input's codes in a panel. At(output) gives a vector of its weights from that output on, exactly, but
// for their scale and kFactor. Products are bound by these instructions, so each vector takes only two or three.
#if defined(WINNOW_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WINNOW_LINES_INL_H
#undef WINNOW_LINES_INL_H
#else
#define WINNOW_LINES_INL_H
#endif

#include <array>
#include <cstdint>
#include <type_traits>

#include "base/numeric.h"
#include "device/cpu/packed_matrix.h"
#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {

template <typename Code>
struct PlainLine {
  static constexpr int kBytes = kPanelRows * sizeof(Code);
  static constexpr float kFactor = std::is_same_v<Code, Fp8> ? kFp8ReadFactor : 1;

  HWY_INLINE Floats At(int output) const { return Read(static_cast<const Code*>(codes) + output); }

  const void* codes;
  const float* zeros = nullptr;
};

struct Int8Line {
  static constexpr int kBytes = kPanelRows;
  static constexpr float kFactor = 1;

  HWY_INLINE Floats At(int output) const {
    return Read(static_cast<const uint8_t*>(codes) + output) - Read(zeros + output);
  }

  const void* codes;
  const float* zeros;  // [kPanelRows] The zero points.
};

// In each lane, the word that holds the output's 4-bit code.
HWY_INLINE Words NibbleWords(const void* codes, [[maybe_unused]] int output) {
#if HWY_TARGET <= HWY_AVX3
  return {_mm512_broadcast_i64x4(_mm256_loadu_si256(static_cast<const __m256i*>(codes)))};
#else
  return hn::LoadU(kW, static_cast<const uint32_t*>(codes) + output % kNibbleWords);
#endif
}

// A code is not moved within its half word. It is masked into the mantissa of the power of two that makes its lowest
// bit worth 1, and that power is subtracted with the zero point.
struct Int4Line {
  static constexpr int kBytes = kPanelRows / 2;
  static constexpr float kFactor = 1;
  static constexpr int kHalf = kPanelRows / 2;
  static constexpr uint32_t kExponent = 0xFF << 23;

  static HWY_INLINE Words Mask(int output) { return hn::LoadU(kW, &kInt4Masks[output % kHalf]); }
  static HWY_INLINE Floats Power(int output) { return hn::BitCast(kF, Mask(output) & SplatWord(kExponent)); }

  HWY_INLINE Floats At(int output) const {
    const Words half = hn::ShiftRightSame(NibbleWords(codes, output), output / kHalf * 16) | SplatWord(kExponent);
    return hn::BitCast(kF, half & Mask(output)) - Read(zeros + output);
  }

  const void* codes;
  const float* zeros;  // [kPanelRows] The zero points plus Power.
};

// Twice an FP4 value is a whole number. It is read as the top byte of an integer.
struct Fp4Line {
  static constexpr int kBytes = kPanelRows / 2;
  static constexpr float kTopByte = 1 << 24;
  static constexpr float kFactor = 0.5F / kTopByte;
  alignas(16) static constexpr auto kDoubled = [] {
    std::array<int8_t, 16> doubled{};
    for (int code = 0; code < 8; ++code) {
      doubled[code] = static_cast<int8_t>(kDoubledFp4 >> 4 * code & 0xF);
      doubled[code + 8] = static_cast<int8_t>(-doubled[code]);
    }
    return doubled;
  }();

  HWY_INLINE Floats At(int output) const {
    const Words words = NibbleWords(codes, output);
    const int nibble = output / kNibbleWords;
#if HWY_TARGET <= HWY_AVX3
    // A vector holds all 16 weights, and the permutation ignores all but the low nibble of an index.
    const Words bits = hn::ShiftLeft<2>(hn::ShiftRight<3>(hn::Iota(kW, 0)) + SplatWord(nibble));
    return {_mm512_permutexvar_ps((words >> bits).raw, (Read(kDoubled.data()) * Splat(kTopByte)).raw)};
#elif HWY_TARGET == HWY_SCALAR
    return Splat(static_cast<float>(kDoubled[hn::GetLane(words) >> nibble * 4 & 0xF]) * kTopByte);
#else
    // One look-up serves the four nibbles that are the same half of their bytes. A second moves one byte to the top.
    const Words table = hn::BitCast(kW, hn::LoadDup128(hn::Repartition<int8_t, FloatTag>(), kDoubled.data()));
    const Words bytes = hn::TableLookupBytes(table, hn::ShiftRightSame(words, nibble % 2 * 4) & SplatWord(0x0F0F0F0F));
    const Words byte = hn::ShiftLeft<2>(hn::Iota(kW, 0) & SplatWord(3)) + SplatWord(nibble / 2);
    const Words top = hn::TableLookupBytesOr0(bytes, hn::ShiftLeft<24>(byte) | SplatWord(0x808080));
    return hn::ConvertTo(kF, hn::BitCast(kI, top));
#endif
  }

  const void* codes;
  const float* zeros;
};

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
