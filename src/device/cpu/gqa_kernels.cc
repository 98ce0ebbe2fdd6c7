#include "device/cpu/gqa_kernels.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/gqa_kernels.cc"
#include <hwy/foreach_target.h>

#include "device/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {
namespace {

// sums[q][0..kBlockSide) += weights[q][i] * block[i][0..kBlockSide), for each i below `depth` in turn.
template <int kQueries, typename Element>
HWY_INLINE void SumDownColumns(const float* const (&weights)[kQueries], const Element* block, int depth,
                               float* const (&sums)[kQueries]) {
  constexpr int kVectors = kQueries > 2 ? 2 : 4;  // Enough sums in flight, and few enough for 16 registers.
  for (ptrdiff_t col = 0; col < kBlockSide; col += ptrdiff_t{kVectors} * kLanes) {
    Floats held[kQueries][kVectors];
    HWY_UNROLL(8)
    for (ptrdiff_t j = 0; j < ptrdiff_t{kQueries} * kVectors; ++j) {
      held[j / kVectors][j % kVectors] = Read(sums[j / kVectors] + col + j % kVectors * kLanes);
    }
    for (ptrdiff_t i = 0; i < depth; ++i) {
      HWY_UNROLL(4)
      for (ptrdiff_t v = 0; v < kVectors; ++v) {
        const Floats line = Read(block + i * kBlockSide + col + v * kLanes);
        HWY_UNROLL(4)
        for (int q = 0; q < kQueries; ++q) held[q][v] = hn::MulAdd(Splat(weights[q][i]), line, held[q][v]);
      }
    }
    HWY_UNROLL(8)
    for (ptrdiff_t j = 0; j < ptrdiff_t{kQueries} * kVectors; ++j) {
      Write(held[j / kVectors][j % kVectors], sums[j / kVectors] + col + j % kVectors * kLanes);
    }
  }
}

// Gives each token's entry the scale that its FP8 codes were read without.
void ApplyScales(const Bf16* scales, float* line) {
  for (int i = 0; i < kBlockSide; i += kLanes) {
    Write(Read(line + i) * Splat(kFp8ReadFactor) * Read(scales + i), line + i);
  }
}

// Turns a page's dot products into the weights of its values, and moves the attender to their peak.
void Weigh(const HeadPage& page, float scale, float* line, Attender& attender) {
  std::fill(line + page.keys, line + kBlockSide, -INFINITY);
  Floats peaks = Splat(attender.peak);
  for (int i = 0; i < kBlockSide; i += kLanes) peaks = hn::Max(peaks, Read(line + i) * Splat(scale));
  const float peak = MaxLane(peaks);

  Floats totals = hn::Zero(kF);
  for (int i = 0; i < kBlockSide; i += kLanes) {
    const Floats weights = ExpOfNegative(Read(line + i) * Splat(scale) - Splat(peak));
    totals += weights;
    Write(weights, line + i);
  }
  const Floats decay = ExpOfNegative(Splat(attender.peak - peak));
  for (int i = 0; i < page.head_dim; i += kLanes) Write(Read(attender.sums + i) * decay, attender.sums + i);
  attender.total = attender.total * hn::GetLane(decay) + SumLanes(totals);
  attender.peak = peak;
}

template <int kQueries, typename Element>
void AttendTogether(const HeadPage& page, float scale, Attender* attenders) {
  const auto* keys = static_cast<const Element*>(page.blocks);
  const Element* values = keys + ptrdiff_t{page.head_dim} * kBlockSide;
  alignas(64) float lines[kQueries][kBlockSide] = {};
  const float* weights[kQueries];
  float* sums[kQueries];

  for (int q = 0; q < kQueries; ++q) {
    weights[q] = attenders[q].query;
    sums[q] = lines[q];
  }
  SumDownColumns(weights, keys, page.head_dim, sums);
  for (int q = 0; q < kQueries; ++q) {
    if (page.scales != nullptr) ApplyScales(page.scales->keys, lines[q]);
    Weigh(page, scale, lines[q], attenders[q]);
    if (page.scales != nullptr) ApplyScales(page.scales->values, lines[q]);
    weights[q] = lines[q];
  }
  for (ptrdiff_t dim = 0; dim < page.head_dim; dim += kBlockSide) {
    for (int q = 0; q < kQueries; ++q) sums[q] = attenders[q].sums + dim;
    SumDownColumns(weights, values + dim * kBlockSide, page.keys, sums);
  }
}

template <typename Element>
void AttendInFours(const HeadPage& page, float scale, Attender* attenders, int count) {
  constexpr void (*kByCount[])(const HeadPage&, float, Attender*) = {
      AttendTogether<1, Element>, AttendTogether<2, Element>, AttendTogether<3, Element>, AttendTogether<4, Element>};
  for (int first = 0; first < count; first += 4) {
    kByCount[std::min(count - first, 4) - 1](page, scale, attenders + first);
  }
}

}  // namespace

void RotateHalves(const float* cos, const float* sin, int pairs, float* x) {
  for (int i = 0; i < pairs; i += kLanes) {
    const Floats u = Read(x + i);
    const Floats v = Read(x + pairs + i);
    Write(u * Read(cos + i) - v * Read(sin + i), x + i);
    Write(v * Read(cos + i) + u * Read(sin + i), x + pairs + i);
  }
}

void AttendToPage(const HeadPage& page, float scale, Attender* attenders, int count) {
  (page.scales == nullptr ? AttendInFours<Bf16> : AttendInFours<Fp8>)(page, scale, attenders, count);
}

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace winnow::cpu {

HWY_EXPORT(RotateHalves);
void RotateHalves(const float* cos, const float* sin, int pairs, float* x) {
  HWY_DYNAMIC_DISPATCH(RotateHalves)(cos, sin, pairs, x);
}

HWY_EXPORT(AttendToPage);
void AttendToPage(const HeadPage& page, float scale, Attender* attenders, int count) {
  HWY_DYNAMIC_DISPATCH(AttendToPage)(page, scale, attenders, count);
}

}  // namespace winnow::cpu
#endif
