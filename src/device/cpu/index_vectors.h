#pragma once

#include "device/cpu/gemm.h"
#include "device/mla_ops.h"

// The indexer's queries and keys, of kIndexDim values each.
namespace winnow::cpu {

inline void NormIndexKey(const float* weights, const float* biases, float* key) {
  Affine(key, 1, -Sum(key, kIndexDim) / kIndexDim, kIndexDim, key);
  Affine(key, InverseRms(SumOfSquares(key, kIndexDim), kIndexDim, kIndexNormEpsilon), 0, kIndexDim, key);
  Multiply(key, weights, kIndexDim, key);
  AddScaled(biases, 1, kIndexDim, key);
}

// Returns the vector's scale.
inline float QuantizeIndexVector(const float* x, Fp8* out) {
  const float scale = IndexScale(MaxMagnitude(x, kIndexDim));
  Quantize(x, 1 / scale, kIndexDim, out);
  return scale;
}

inline void WriteIndexKey(IndexPage* cache, int64_t token, const float* key) {
  IndexPage& page = cache[token / kPageTokens];
  page.scales[token % kPageTokens] = QuantizeIndexVector(key, page.keys[token % kPageTokens]);
}

}  // namespace winnow::cpu
