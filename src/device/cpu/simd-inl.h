// What the kernels share. Like them it is compiled once for each SIMD target, which is what this guard allows.
#if defined(WINNOW_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WINNOW_SIMD_INL_H
#undef WINNOW_SIMD_INL_H
#else
#define WINNOW_SIMD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "base/numeric.h"
#include "device/cpu/panel.h"

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, 16>;
template <typename T>
using Tag = hn::Rebind<T, FloatTag>;  // As many lanes of another type.
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<Tag<int32_t>>;
using Words = hn::Vec<Tag<uint32_t>>;

inline constexpr FloatTag kF;
inline constexpr Tag<int32_t> kI;
inline constexpr Tag<uint32_t> kW;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF));

HWY_INLINE Floats Splat(float value) { return hn::Set(kF, value); }
HWY_INLINE Words SplatWord(uint32_t value) { return hn::Set(kW, value); }
HWY_INLINE float SumLanes(Floats v) { return hn::GetLane(hn::SumOfLanes(kF, v)); }
HWY_INLINE float MaxLane(Floats v) { return hn::GetLane(hn::MaxOfLanes(kF, v)); }

HWY_INLINE Floats Read(const float* from) { return hn::LoadU(kF, from); }

HWY_INLINE Floats Read(const Bf16* from) {
  const auto bits = hn::LoadU(Tag<uint16_t>(), reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(kF, hn::ShiftLeft<16>(hn::PromoteTo(kW, bits)));
}

HWY_INLINE Floats Read(const F16* from) {
  const auto bits = hn::LoadU(Tag<uint16_t>(), reinterpret_cast<const uint16_t*>(from));
  return hn::PromoteTo(kF, hn::BitCast(Tag<hwy::float16_t>(), bits));
}

HWY_INLINE Floats Read(const E8m0* from) {
  const auto bits = hn::LoadU(Tag<uint8_t>(), reinterpret_cast<const uint8_t*>(from));
  return hn::BitCast(kF, hn::ShiftLeft<23>(hn::PromoteTo(kW, bits)));
}

template <std::integral Narrow>
HWY_INLINE Floats Read(const Narrow* from) {
  return hn::ConvertTo(kF, hn::PromoteTo(kI, hn::LoadU(Tag<Narrow>(), from)));
}

// Reads FP8 codes as their values divided by kFp8ReadFactor. They pass through half precision, whose conversion is
// exact and has no penalty for subnormals. The two NaN codes come out finite.
template <typename Halves>
HWY_INLINE auto ReadAsHalves(Halves halves, const Fp8* from) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Halves>(), reinterpret_cast<const int8_t*>(from));
  return hn::AndNot(hn::Set(halves, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(halves, codes)));  // The sign came twice.
}

HWY_INLINE Floats Read(const Fp8* from) {
  return hn::PromoteTo(kF, hn::BitCast(Tag<hwy::float16_t>(), ReadAsHalves(Tag<int16_t>(), from)));
}

HWY_INLINE void Write(Floats v, float* to) { hn::StoreU(v, kF, to); }

// Rounds as ToBf16 does.
HWY_INLINE void Write(Floats v, Bf16* to) {
  const Words bits = hn::BitCast(kW, v);
  const Words rounded = hn::ShiftRight<16>(bits + SplatWord(0x7FFF) + (hn::ShiftRight<16>(bits) & SplatWord(1)));
  const Ints code = hn::IfThenElse(hn::RebindMask(kI, hn::IsNaN(v)), hn::Set(kI, 0x7FFF), hn::BitCast(kI, rounded));
  hn::StoreU(hn::DemoteTo(Tag<uint16_t>(), code), Tag<uint16_t>(), reinterpret_cast<uint16_t*>(to));
}

// For arrays of any length, of which `left` values remain. The last few then get the same arithmetic as the others.
template <typename T>
HWY_INLINE hn::Vec<Tag<T>> ReadUpTo(const T* from, int left, T padding) {
  if (HWY_LIKELY(left >= kLanes)) return hn::LoadU(Tag<T>(), from);
  T lanes[kLanes];
  std::fill_n(lanes, kLanes, padding);
  std::copy_n(from, left, lanes);
  return hn::LoadU(Tag<T>(), lanes);
}

HWY_INLINE void WriteUpTo(Floats v, float* to, int left) {
  if (HWY_LIKELY(left >= kLanes)) return Write(v, to);
  float lanes[kLanes];
  Write(v, lanes);
  std::copy_n(lanes, left, to);
}

// exp(x) for x <= 0. Results below 1e-30 are zero, since they lead to subnormals, which are slow. NaN stays NaN.
HWY_INLINE Floats ExpOfNegative(Floats x) {
  const auto vanishing = x < Splat(-70);
  const Floats power = hn::IfThenZeroElse(vanishing, hn::Exp(kF, hn::IfThenZeroElse(vanishing, x)));
  return hn::IfThenElse(hn::IsNaN(x), x, power);
}

// Mix32 and RandomBits of base/random.h, for a vector of indices.
HWY_INLINE Words MixLanes(Words x) {
  x = (x ^ hn::ShiftRight<16>(x)) * SplatWord(0x85EBCA6BU);
  x = (x ^ hn::ShiftRight<13>(x)) * SplatWord(0xC2B2AE35U);
  return x ^ hn::ShiftRight<16>(x);
}

HWY_INLINE Words RandomLanes(uint64_t key, Words index) {
  return MixLanes(MixLanes(index ^ SplatWord(static_cast<uint32_t>(key))) + SplatWord(key >> 32));
}

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
