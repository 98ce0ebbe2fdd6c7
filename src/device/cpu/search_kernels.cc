#include "device/cpu/search_kernels.h"

#include <algorithm>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/search_kernels.cc"
#include <hwy/foreach_target.h>

#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

}  // namespace

bool AllFinite(const float* values, int count) {
  for (int i = 0; i < count; i += kLanes) {
    if (!hn::AllTrue(kF, hn::IsFinite(ReadUpTo(values + i, count - i, 0.0F)))) return false;
  }
  return true;
}

int ArgMax(const float* values, int count) {
  Floats peaks = Splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) peaks = hn::Max(ReadUpTo(values + i, count - i, -kInfinity), peaks);
  const Floats peak = hn::MaxOfLanes(kF, peaks);
  for (int i = 0; i < count; i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kF, ReadUpTo(values + i, count - i, kNan) == peak);
    if (lane >= 0) return i + static_cast<int>(lane);
  }
  return 0;
}

int Collect(const float* values, int count, int first_id, float low, float* kept, int32_t* ids) {
  size_t size = 0;
  Ints id = hn::Iota(kI, first_id);
  for (int i = 0; i < count; i += kLanes, id += hn::Set(kI, kLanes)) {
    const Floats value = ReadUpTo(values + i, count - i, kNan);
    const auto keep = value >= Splat(low);
    hn::CompressStore(id, hn::RebindMask(kI, keep), kI, ids + size);
    size += hn::CompressStore(value, keep, kF, kept + size);
  }
  return static_cast<int>(size);
}

int Filter(const float* values, int count, float low, float high, float* kept, int32_t* ids) {
  size_t size = 0;
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = ReadUpTo(values + i, count - i, kNan);
    const auto keep = hn::And(value >= Splat(low), value <= Splat(high));
    if (ids != nullptr) hn::CompressStore(ReadUpTo(ids + i, count - i, 0), hn::RebindMask(kI, keep), kI, ids + size);
    size += hn::CompressStore(value, keep, kF, kept + size);
  }
  return static_cast<int>(size);
}

Tally CountAround(const float* values, int count, float pivot) {
  size_t above = 0;
  size_t equal = 0;
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = ReadUpTo(values + i, count - i, kNan);
    above += hn::CountTrue(kF, value > Splat(pivot));
    equal += hn::CountTrue(kF, value == Splat(pivot));
  }
  return {static_cast<double>(above), static_cast<double>(equal)};
}

Tally MassAround(const float* values, int count, float pivot, float peak) {
  constexpr int kRun = 32 * kLanes;  // Floats are summed only this far, so that a long tail is not rounded away.
  Tally tally;
  for (int first = 0; first < count; first += kRun) {
    Floats above = hn::Zero(kF);
    Floats equal = hn::Zero(kF);
    for (int i = first; i < std::min(count, first + kRun); i += kLanes) {
      const Floats value = ReadUpTo(values + i, count - i, -kInfinity);
      const Floats mass = ExpOfNegative(value - Splat(peak));
      above += hn::IfThenElseZero(value > Splat(pivot), mass);
      equal += hn::IfThenElseZero(value == Splat(pivot), mass);
    }
    tally.above += SumLanes(above);
    tally.equal += SumLanes(equal);
  }
  return tally;
}

void PenalizeAll(const float* logits, const uint16_t* counts, int count, const Sampling& sampling, float* out) {
  const Floats repetition = Splat(sampling.repetition_penalty);
  for (int i = 0; i < count; i += kLanes) {
    const Floats logit = ReadUpTo(logits + i, count - i, 0.0F);
    const Ints entry = hn::PromoteTo(kI, ReadUpTo(counts + i, count - i, uint16_t{0}));
    const Floats generated = hn::ConvertTo(kF, entry & hn::Set(kI, kMaxCount));
    const Floats scaled = hn::IfThenElse(logit > hn::Zero(kF), logit / repetition, logit * repetition);
    const Floats lowered = scaled - Splat(sampling.frequency_penalty) * generated - Splat(sampling.presence_penalty);
    const Floats penalized = hn::IfThenElse(generated > hn::Zero(kF), lowered, scaled);
    WriteUpTo(hn::IfThenElse(hn::RebindMask(kF, entry == hn::Zero(kI)), logit, penalized), out + i, count - i);
  }
}

void ApplyMask(const float* values, const uint32_t* mask, int count, float* out) {
  const Words lane_bits = SplatWord(1) << hn::Iota(kW, 0);
  for (int i = 0; i < count; i += kLanes) {
    const auto allowed = hn::RebindMask(kF, hn::TestBit(SplatWord(mask[i / 32] >> (i % 32)), lane_bits));
    WriteUpTo(hn::IfThenElse(allowed, ReadUpTo(values + i, count - i, 0.0F), Splat(-kInfinity)), out + i, count - i);
  }
}

void Divide(const float* values, float divisor, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    WriteUpTo(ReadUpTo(values + i, count - i, 0.0F) / Splat(divisor), out + i, count - i);
  }
}

void AddGumbelNoise(uint64_t key, const int32_t* tokens, int count, float* values) {
  for (int i = 0; i < count; i += kLanes) {
    const Words bits = RandomLanes(key, hn::BitCast(kW, ReadUpTo(tokens + i, count - i, 0)));
    const Floats draw = hn::ConvertTo(kF, hn::BitCast(kI, hn::ShiftRight<1>(bits)));
    const Floats uniform = (draw + Splat(0.5F)) * Splat(0x1.fffffcp-32F);
    // -log(1 - u) = log1p(u / (1 - u)), whose argument is in the range that Log1p is made for.
    const Floats exponential = hn::Log1p(kF, uniform / (Splat(1) - uniform));
    WriteUpTo(ReadUpTo(values + i, count - i, 0.0F) - hn::Log(kF, exponential), values + i, count - i);
  }
}

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace winnow::cpu {

HWY_EXPORT(AllFinite);
bool AllFinite(const float* values, int count) { return HWY_DYNAMIC_DISPATCH(AllFinite)(values, count); }

HWY_EXPORT(ArgMax);
int ArgMax(const float* values, int count) { return HWY_DYNAMIC_DISPATCH(ArgMax)(values, count); }

HWY_EXPORT(Collect);
int Collect(const float* values, int count, int first_id, float low, float* kept, int32_t* ids) {
  return HWY_DYNAMIC_DISPATCH(Collect)(values, count, first_id, low, kept, ids);
}

HWY_EXPORT(Filter);
int Filter(const float* values, int count, float low, float high, float* kept, int32_t* ids) {
  return HWY_DYNAMIC_DISPATCH(Filter)(values, count, low, high, kept, ids);
}

HWY_EXPORT(CountAround);
Tally CountAround(const float* values, int count, float pivot) {
  return HWY_DYNAMIC_DISPATCH(CountAround)(values, count, pivot);
}

HWY_EXPORT(MassAround);
Tally MassAround(const float* values, int count, float pivot, float peak) {
  return HWY_DYNAMIC_DISPATCH(MassAround)(values, count, pivot, peak);
}

HWY_EXPORT(PenalizeAll);
void PenalizeAll(const float* logits, const uint16_t* counts, int count, const Sampling& sampling, float* out) {
  HWY_DYNAMIC_DISPATCH(PenalizeAll)(logits, counts, count, sampling, out);
}

HWY_EXPORT(ApplyMask);
void ApplyMask(const float* values, const uint32_t* mask, int count, float* out) {
  HWY_DYNAMIC_DISPATCH(ApplyMask)(values, mask, count, out);
}

HWY_EXPORT(Divide);
void Divide(const float* values, float divisor, int count, float* out) {
  HWY_DYNAMIC_DISPATCH(Divide)(values, divisor, count, out);
}

HWY_EXPORT(AddGumbelNoise);
void AddGumbelNoise(uint64_t key, const int32_t* tokens, int count, float* values) {
  HWY_DYNAMIC_DISPATCH(AddGumbelNoise)(key, tokens, count, values);
}

}  // namespace winnow::cpu
#endif
