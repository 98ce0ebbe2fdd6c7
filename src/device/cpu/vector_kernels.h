#pragma once

#include <cstdint>

#include "device/recurrent_ops.h"
#include "device/tensors.h"

// SIMD arithmetic on short arrays. An output may be the same array as an input.
namespace winnow::cpu {

// These take a multiple of 16 values.
void Widen(const Bf16* x, float scale, int count, float* out);     // out = x * scale
void Narrow(const float* x, float scale, int count, Bf16* out);    // out = ToBf16(x * scale)
void Quantize(const float* x, float scale, int count, Fp8* out);   // out = ToFp8(x * scale)
void Dequantize(const Fp8* x, float scale, int count, Bf16* out);  // out = ToBf16(x * scale)
void AddScaled(const float* x, float scale, int count, float* sums);
void Multiply(const float* x, const float* y, int count, float* out);
float MaxMagnitude(const float* x, int count);  // NaN if any value is.
float SumOfSquares(const float* x, int count);
float Dot(const Bf16* x, const Bf16* y, int count);  // Of a multiple of 32.

// Writes `count` columns of a Normed's row: values = ToBf16(x * weights), and the sum of x^2 over each tile.
void WriteNormed(const float* x, const float* weights, int count, Bf16* values, float* squares);

// out = ToBf16(silu(gate * scale) * up * scale), with the clamps of MlpWeights::limit.
void GatedSilu(const float* gate, const float* up, float scale, float limit, int count, Bf16* out);

// What one token brings to one head of a KdaOp.
struct DeltaRuleInputs {
  float query[kKdaDim];
  float key[kKdaDim];
  float value[kKdaDim];
  float decay[kKdaDim];  // The factors themselves.
  float beta;
};
// Updates `state`, which is [keys, values], and reads it with the query.
void DeltaRuleStep(const DeltaRuleInputs& token, float* state, float* out);

// The turn of each pair of a Rope at one position.
struct Rotation {
  float cos[kRopeDim / 2];
  float sin[kRopeDim / 2];
  bool interleaved;
};
void Rotate(const Rotation& rotation, float* x);  // Turns kRopeDim values.

// out[i] = RandomNormal(key, first + i * step)
void RandomNormals(uint64_t key, uint64_t first, uint32_t step, int count, float* out);

// These take any number of values.
float Sum(const float* x, int count);
void Add(const float* x, const float* y, int count, float* out);
void Affine(const float* x, float scale, float offset, int count, float* out);  // out = x * scale + offset
void Sigmoid(const float* x, int count, float* out);
void Exponentiate(const float* x, float peak, float scale, int count, float* out);  // out = exp((x - peak) * scale)

}  // namespace winnow::cpu
