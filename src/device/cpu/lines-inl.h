// A line is the codes of one or two inputs in a panel. At(output) gives a vector of them from that output on. Products
// are bound by these instructions, so each vector takes only two or three.
#if defined(WINNOW_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WINNOW_LINES_INL_H
#undef WINNOW_LINES_INL_H
#else
#define WINNOW_LINES_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "base/numeric.h"
#include "device/cpu/panel.h"
#include "device/cpu/simd-inl.h"

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define WINNOW_UNROLL _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {

// One input's weights, exactly, but for their scale and kFactor.
template <typename Code>
struct PlainLine {
  using Lane = float;
  static constexpr int kInputs = 1;
  static constexpr int kBytes = kPanelRows * sizeof(Code);
  static constexpr float kFactor = std::is_same_v<Code, Fp8> ? kFp8ReadFactor : 1;
  static constexpr float kOffset = 0;

  HWY_INLINE Floats At(int output) const { return Read(static_cast<const Code*>(codes) + output); }

  const void* codes;
};

// Makes Width outputs of a line ready to be read. They start at `first`, a multiple of that power of two.
template <int Width, typename Line>
HWY_INLINE Line Stretch(const Line& line, int /*first*/) {
  return line;
}

// FP8 goes by way of memory, from which Zen 3 converts half precision four times as fast as from a register.
template <int Width>
class Fp8Stretch {
 public:
  HWY_INLINE explicit Fp8Stretch(const Fp8* codes) {
    const hn::CappedTag<int16_t, std::min(Width, 2 * kLanes)> halves;
    WINNOW_UNROLL for (size_t i = 0; i < Width; i += hn::MaxLanes(halves)) {
      hn::Store(ReadAsHalves(halves, codes + i), halves, bits_ + i);
    }
    asm("" : "+m"(bits_));
  }

  HWY_INLINE Floats At(int output) const { return Read(reinterpret_cast<const F16*>(bits_) + (output & (Width - 1))); }

 private:
  HWY_ALIGN int16_t bits_[Width];
};

template <int Width>
HWY_INLINE Fp8Stretch<Width> Stretch(const PlainLine<Fp8>& line, int first) {
  return Fp8Stretch<Width>(static_cast<const Fp8*>(line.codes) + first);
}

// Two inputs' codes, one in each half of a lane. A weight is its code less the zero point and kOffset, times its scale
// and kFactor.
template <int Bits>
struct PairLine {
  using Lane = int32_t;
  static constexpr int kInputs = 2;
  static constexpr int kBytes = PairWords(Bits) * sizeof(Lane);
  static constexpr float kFactor = 1;
  static constexpr float kOffset = 0;

  HWY_INLINE Ints At(int output) const {
    const Ints words = hn::LoadU(kI, static_cast<const Lane*>(codes) + output % PairWords(Bits));
    if constexpr (Bits == 16) return words;
    const auto mask = static_cast<int32_t>(((1U << Bits) - 1) * 0x10001);
    return hn::ShiftRightSame(words, output / PairWords(Bits) * Bits) & hn::Set(kI, mask);
  }

  const void* codes;
};

// The stored code 0 is raised to 0, so looking up all bytes leaves the upper ones zero.
struct Fp4Line : PairLine<4> {
  static constexpr float kFactor = 0.5F;
  static constexpr float kOffset = kFp4Offset;
  alignas(16) static constexpr auto kRaised = [] {
    std::array<uint8_t, 16> raised{};
    for (int code = 0; code < 16; ++code) raised[code ^ kFp4Flip] = static_cast<uint8_t>(RaisedFp4(code));
    return raised;
  }();

  HWY_INLINE Ints At(int output) const {
    const Ints pairs = PairLine::At(output);
#if HWY_TARGET == HWY_SCALAR
    return hn::Set(kI, kRaised[hn::GetLane(pairs) & 0xF] | kRaised[hn::GetLane(pairs) >> 16] << 16);
#else
    return hn::TableLookupBytes(hn::LoadDup128(hn::Repartition<uint8_t, FloatTag>(), kRaised.data()), pairs);
#endif
  }
};

// sums + a * b. With pairs, it adds the products of both halves.
HWY_INLINE Floats AddProducts(Floats a, Floats b, Floats sums) { return hn::MulAdd(a, b, sums); }

HWY_INLINE Ints AddProducts(Ints a, Ints b, Ints sums) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(b.raw), "v"(a.raw));  // VNNI.
  return sums;
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  const hn::Repartition<int16_t, FloatTag> halves;
  Ints unused = hn::Zero(kI);
  sums = hn::ReorderWidenMulAccumulate(kI, hn::BitCast(halves, a), hn::BitCast(halves, b), sums, unused);
  asm("" : "+v"(sums.raw));  // GCC would keep each sum twice, as two types of vector, and run out of registers.
  return sums;
#else
  const Ints lows = hn::ShiftRight<16>(hn::ShiftLeft<16>(a)) * hn::ShiftRight<16>(hn::ShiftLeft<16>(b));
  return sums + lows + hn::ShiftRight<16>(a) * hn::ShiftRight<16>(b);
#endif
}

// kBlockCols inputs, as the lines with this kind of lane multiply them.
template <typename Lane>
struct InputBlock;

template <>
struct InputBlock<float> : FloatInputs {
  HWY_INLINE void Take(const Bf16* x) {
    for (int i = 0; i < kBlockCols; i += kLanes) Write(Read(x + i), lanes + i);
  }
};

template <>
struct InputBlock<int32_t> : IntegerInputs {
  HWY_INLINE void Take(const Bf16* x) {
    const hn::CappedTag<int32_t, kLeastDepth / 2> ints;
    const hn::RebindToFloat<decltype(ints)> floats;
    constexpr int kStep = std::min(kLanes, kLeastDepth / 2);
    const auto* words = reinterpret_cast<const int32_t*>(x);

    const auto exponent = hn::Set(ints, 0xFF << 23);
    auto power = hn::Set(ints, 15 << 23);  // So that the step is a normal number.
    WINNOW_UNROLL for (int i = 0; i < kBlockCols / 2; i += kStep) {
      const auto both = hn::LoadU(ints, words + i);
      power = hn::Max(power, hn::Max(both & exponent, hn::ShiftLeft<16>(both) & exponent));
    }
    // An input that is not finite makes the step infinite, and then no product is finite either.
    const auto steps = hn::BitCast(floats, hn::MaxOfLanes(ints, power)) * hn::Set(floats, 0x1p-14F);
    const auto inverse = hn::BitCast(floats, hn::Set(ints, 254 << 23) - hn::BitCast(ints, steps));
    step = hn::GetLane(steps);

    auto total = hn::Zero(floats);
    totals[0] = 0;
    WINNOW_UNROLL for (int run = 0; run < kBlockCols / kLeastDepth; ++run) {
      for (int i = run * kLeastDepth / 2; i < (run + 1) * kLeastDepth / 2; i += kStep) {
        const auto both = hn::LoadU(ints, words + i);
        const auto low = hn::NearestInt(hn::BitCast(floats, hn::ShiftLeft<16>(both)) * inverse);
        const auto high = hn::NearestInt(hn::BitCast(floats, both & hn::Set(ints, ~0xFFFF)) * inverse);
        hn::Store((low & hn::Set(ints, 0xFFFF)) | hn::ShiftLeft<16>(high), ints, lanes + i);
        total = total + hn::ConvertTo(floats, low) + hn::ConvertTo(floats, high);
      }
      totals[run + 1] = hn::GetLane(hn::SumOfLanes(floats, total));
    }
  }

  // From the sums of code * integer over `depth` inputs from `first` on, those of (code - zero) * input.
  HWY_INLINE Floats Restore(Ints sums, Floats zeros, int first, int depth) const {
    const float total = totals[(first + depth) / kLeastDepth] - totals[first / kLeastDepth];
    return hn::NegMulAdd(zeros, Splat(total), hn::ConvertTo(kF, sums)) * Splat(step);
  }
};

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
