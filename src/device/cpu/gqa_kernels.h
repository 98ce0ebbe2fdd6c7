#pragma once

#include <limits>

#include "device/gqa_ops.h"

// The SIMD arithmetic of GQA.
namespace winnow::cpu {

// Turns each pair (x[i], x[i + pairs]). `pairs` is a multiple of 16.
void RotateHalves(const float* cos, const float* sin, int pairs, float* x);

// A query on its way through the cache.
struct alignas(64) Attender {
  float query[kMaxGqaHeadDim];
  float sums[kMaxGqaHeadDim] = {};  // Of exp(score - peak) * value.
  float total = 0;                  // Of exp(score - peak).
  float peak = -std::numeric_limits<float>::infinity();
};

// One head's part of a page, of which the first `keys` tokens count.
struct HeadPage {
  const void* blocks;
  const KvScales* scales;  // Null in BF16.
  int head_dim;
  int keys;
};

// Takes the page into each attender's sums, with scores of scale * query . key.
void AttendToPage(const HeadPage& page, float scale, Attender* attenders, int count);

}  // namespace winnow::cpu
