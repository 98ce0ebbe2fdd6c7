#include "device/cpu/vector_kernels.h"

#include "base/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/vector_kernels.cc"
#include <hwy/foreach_target.h>

#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats Logistic(Floats x) {
  const Floats small = ExpOfNegative(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < hn::Zero(kF), small, Splat(1)) / (Splat(1) + small);
}

}  // namespace

void Widen(const Bf16* x, float scale, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) Write(Read(x + i) * Splat(scale), out + i);
}

void Narrow(const float* x, float scale, int count, Bf16* out) {
  for (int i = 0; i < count; i += kLanes) Write(Read(x + i) * Splat(scale), out + i);
}

void Quantize(const float* x, float scale, int count, Fp8* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = Read(x + i) * Splat(scale);
    const Floats magnitude = hn::Min(hn::Abs(value), Splat(kFp8Max));
    const Ints bits = hn::BitCast(kI, magnitude);
    const Ints odd = hn::ShiftRight<20>(bits) & hn::Set(kI, 1);
    const Ints normal = hn::ShiftRight<20>(bits + hn::Set(kI, 0x7FFFF - (120 << 23)) + odd);
    const Ints subnormal = hn::BitCast(kI, magnitude + Splat(0x1p14F)) & hn::Set(kI, 0xF);
    Ints code = hn::IfThenElse(hn::RebindMask(kI, magnitude < Splat(0x1p-6F)), subnormal, normal);
    code = hn::IfThenElse(hn::RebindMask(kI, hn::IsNaN(value)), hn::Set(kI, 0x7F), code);
    code = code | (hn::ShiftRight<24>(hn::BitCast(kI, value)) & hn::Set(kI, 0x80));
    hn::StoreU(hn::DemoteTo(Tag<uint8_t>(), code), Tag<uint8_t>(), reinterpret_cast<uint8_t*>(out + i));
  }
}

void Dequantize(const Fp8* x, float scale, int count, Bf16* out) {
  for (int i = 0; i < count; i += kLanes) Write(Read(x + i) * Splat(scale * kFp8ReadFactor), out + i);
}

void AddScaled(const float* x, float scale, int count, float* sums) {
  for (int i = 0; i < count; i += kLanes) Write(hn::MulAdd(Read(x + i), Splat(scale), Read(sums + i)), sums + i);
}

void Multiply(const float* x, const float* y, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) Write(Read(x + i) * Read(y + i), out + i);
}

// Magnitudes compare as their bits do, among which a NaN's are the largest.
float MaxMagnitude(const float* x, int count) {
  Ints peaks = hn::Zero(kI);
  for (int i = 0; i < count; i += kLanes) peaks = hn::Max(peaks, hn::BitCast(kI, hn::Abs(Read(x + i))));
  return hn::GetLane(hn::BitCast(kF, hn::MaxOfLanes(kI, peaks)));
}

float SumOfSquares(const float* x, int count) {
  Floats sums = hn::Zero(kF);
  for (int i = 0; i < count; i += kLanes) sums = hn::MulAdd(Read(x + i), Read(x + i), sums);
  return SumLanes(sums);
}

float Dot(const Bf16* x, const Bf16* y, int count) {
  Floats even = hn::Zero(kF);
  Floats odd = hn::Zero(kF);
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = hn::MulAdd(Read(x + i), Read(y + i), even);
    odd = hn::MulAdd(Read(x + i + kLanes), Read(y + i + kLanes), odd);
  }
  return SumLanes(even + odd);
}

void WriteNormed(const float* x, const float* weights, int count, Bf16* values, float* squares) {
  for (int i = 0; i < count; i += kLanes) Write(Read(x + i) * Read(weights + i), values + i);
  for (int i = 0; i < count; i += kNormTile) squares[i / kNormTile] = SumOfSquares(x + i, kNormTile);
}

void GatedSilu(const float* gate, const float* up, float scale, float limit, int count, Bf16* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats g = Read(gate + i) * Splat(scale);
    Floats u = Read(up + i) * Splat(scale);
    g = hn::IfThenElse(g > Splat(limit), Splat(limit), g);
    u = hn::IfThenElse(hn::Abs(u) > Splat(limit), hn::CopySign(Splat(limit), u), u);
    Write(g * Logistic(g) * u, out + i);
  }
}

void DeltaRuleStep(const DeltaRuleInputs& token, float* state, float* out) {
  for (ptrdiff_t col = 0; col < kKdaDim; col += kLanes) {
    const auto decayed = [&](ptrdiff_t i) { return Read(state + i * kKdaDim + col) * Splat(token.decay[i]); };
    Floats predicted = Splat(0.0F);
    for (ptrdiff_t i = 0; i < kKdaDim; ++i) predicted = hn::MulAdd(decayed(i), Splat(token.key[i]), predicted);
    const Floats delta = (Read(token.value + col) - predicted) * Splat(token.beta);
    Floats result = Splat(0.0F);
    for (ptrdiff_t i = 0; i < kKdaDim; ++i) {
      const Floats updated = hn::MulAdd(delta, Splat(token.key[i]), decayed(i));
      Write(updated, state + i * kKdaDim + col);
      result = hn::MulAdd(updated, Splat(token.query[i]), result);
    }
    Write(result, out + col);
  }
}

void Rotate(const Rotation& rotation, float* x) {
  constexpr int kPairs = kRopeDim / 2;
  for (ptrdiff_t i = 0; i < kPairs; i += kLanes) {
    Floats u = Read(x + i);
    Floats v = Read(x + kPairs + i);
    if (rotation.interleaved) hn::LoadInterleaved2(kF, x + 2 * i, u, v);
    const Floats turned_u = u * Read(rotation.cos + i) - v * Read(rotation.sin + i);
    const Floats turned_v = v * Read(rotation.cos + i) + u * Read(rotation.sin + i);
    if (rotation.interleaved) {
      hn::StoreInterleaved2(turned_u, turned_v, kF, x + 2 * i);
    } else {
      Write(turned_u, x + i);
      Write(turned_v, x + kPairs + i);
    }
  }
}

void RandomNormals(uint64_t key, uint64_t first, uint32_t step, int count, float* out) {
  if (first >> 32 != (first + uint64_t{step} * count) >> 32) {  // The key changes on the way: once in 2^32 values.
    for (int i = 0; i < count; ++i) out[i] = RandomNormal(key, first + uint64_t{step} * i);
    return;
  }
  Words index = SplatWord(static_cast<uint32_t>(first)) + hn::Iota(kW, 0) * SplatWord(step);
  for (int i = 0; i < count; i += kLanes, index += SplatWord(step * kLanes)) {
    const Words bits = RandomLanes(key + (first >> 32), index);
    const Words pairs = (bits & SplatWord(0x00FF00FF)) + (hn::ShiftRight<8>(bits) & SplatWord(0x00FF00FF));
    const Words sum = (pairs & SplatWord(0xFFFF)) + hn::ShiftRight<16>(pairs);
    Write((hn::ConvertTo(kF, hn::BitCast(kI, sum)) - Splat(510)) * Splat(1.0F / 147.8F), out + i);
  }
}

float Sum(const float* x, int count) {
  Floats sums = hn::Zero(kF);
  for (int i = 0; i < count; i += kLanes) sums += ReadUpTo(x + i, count - i, 0.0F);
  return SumLanes(sums);
}

void Add(const float* x, const float* y, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    WriteUpTo(ReadUpTo(x + i, count - i, 0.0F) + ReadUpTo(y + i, count - i, 0.0F), out + i, count - i);
  }
}

void Affine(const float* x, float scale, float offset, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    WriteUpTo(hn::MulAdd(ReadUpTo(x + i, count - i, 0.0F), Splat(scale), Splat(offset)), out + i, count - i);
  }
}

void Sigmoid(const float* x, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    WriteUpTo(Logistic(ReadUpTo(x + i, count - i, 0.0F)), out + i, count - i);
  }
}

void Exponentiate(const float* x, float peak, float scale, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    WriteUpTo(ExpOfNegative((ReadUpTo(x + i, count - i, peak) - Splat(peak)) * Splat(scale)), out + i, count - i);
  }
}

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace winnow::cpu {

HWY_EXPORT(Widen);
void Widen(const Bf16* x, float scale, int count, float* out) { HWY_DYNAMIC_DISPATCH(Widen)(x, scale, count, out); }

HWY_EXPORT(Narrow);
void Narrow(const float* x, float scale, int count, Bf16* out) { HWY_DYNAMIC_DISPATCH(Narrow)(x, scale, count, out); }

HWY_EXPORT(Quantize);
void Quantize(const float* x, float scale, int count, Fp8* out) {
  HWY_DYNAMIC_DISPATCH(Quantize)(x, scale, count, out);
}

HWY_EXPORT(Dequantize);
void Dequantize(const Fp8* x, float scale, int count, Bf16* out) {
  HWY_DYNAMIC_DISPATCH(Dequantize)(x, scale, count, out);
}

HWY_EXPORT(AddScaled);
void AddScaled(const float* x, float scale, int count, float* sums) {
  HWY_DYNAMIC_DISPATCH(AddScaled)(x, scale, count, sums);
}

HWY_EXPORT(Multiply);
void Multiply(const float* x, const float* y, int count, float* out) {
  HWY_DYNAMIC_DISPATCH(Multiply)(x, y, count, out);
}

HWY_EXPORT(MaxMagnitude);
float MaxMagnitude(const float* x, int count) { return HWY_DYNAMIC_DISPATCH(MaxMagnitude)(x, count); }

HWY_EXPORT(SumOfSquares);
float SumOfSquares(const float* x, int count) { return HWY_DYNAMIC_DISPATCH(SumOfSquares)(x, count); }

HWY_EXPORT(Dot);
float Dot(const Bf16* x, const Bf16* y, int count) { return HWY_DYNAMIC_DISPATCH(Dot)(x, y, count); }

HWY_EXPORT(WriteNormed);
void WriteNormed(const float* x, const float* weights, int count, Bf16* values, float* squares) {
  HWY_DYNAMIC_DISPATCH(WriteNormed)(x, weights, count, values, squares);
}

HWY_EXPORT(GatedSilu);
void GatedSilu(const float* gate, const float* up, float scale, float limit, int count, Bf16* out) {
  HWY_DYNAMIC_DISPATCH(GatedSilu)(gate, up, scale, limit, count, out);
}

HWY_EXPORT(DeltaRuleStep);
void DeltaRuleStep(const DeltaRuleInputs& token, float* state, float* out) {
  HWY_DYNAMIC_DISPATCH(DeltaRuleStep)(token, state, out);
}

HWY_EXPORT(Rotate);
void Rotate(const Rotation& rotation, float* x) { HWY_DYNAMIC_DISPATCH(Rotate)(rotation, x); }

HWY_EXPORT(RandomNormals);
void RandomNormals(uint64_t key, uint64_t first, uint32_t step, int count, float* out) {
  HWY_DYNAMIC_DISPATCH(RandomNormals)(key, first, step, count, out);
}

HWY_EXPORT(Sum);
float Sum(const float* x, int count) { return HWY_DYNAMIC_DISPATCH(Sum)(x, count); }

HWY_EXPORT(Add);
void Add(const float* x, const float* y, int count, float* out) { HWY_DYNAMIC_DISPATCH(Add)(x, y, count, out); }

HWY_EXPORT(Affine);
void Affine(const float* x, float scale, float offset, int count, float* out) {
  HWY_DYNAMIC_DISPATCH(Affine)(x, scale, offset, count, out);
}

HWY_EXPORT(Sigmoid);
void Sigmoid(const float* x, int count, float* out) { HWY_DYNAMIC_DISPATCH(Sigmoid)(x, count, out); }

HWY_EXPORT(Exponentiate);
void Exponentiate(const float* x, float peak, float scale, int count, float* out) {
  HWY_DYNAMIC_DISPATCH(Exponentiate)(x, peak, scale, count, out);
}

}  // namespace winnow::cpu
#endif
