#pragma once

#include <cstdint>
#include <limits>

#include "device/sequence_ops.h"

// SIMD passes over long arrays of any length: logits, and the indexer's scores. An output may be the same array as its
// input. No comparison holds for a NaN, so they are never counted or kept.
namespace winnow::cpu {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Collect and Filter may overwrite this many entries after those that they keep.
inline constexpr int kFilterSlack = 16;

bool AllFinite(const float* values, int count);

// The first place of the largest value. It is a valid place whatever the values are.
int ArgMax(const float* values, int count);

// Copies the values that are at least `low`, in order, with their places counted from `first_id`. Returns how many.
int Collect(const float* values, int count, int first_id, float low, float* kept, int32_t* ids);

// Copies the values in [low, high], in order, and compacts `ids` to match unless it is null. Returns how many.
int Filter(const float* values, int count, float low, float high, float* kept, int32_t* ids);

// The weight of the values that are above a pivot, and of those that equal it.
struct Tally {
  double above = 0;
  double equal = 0;
};
Tally CountAround(const float* values, int count, float pivot);             // Each weighs 1.
Tally MassAround(const float* values, int count, float pivot, float peak);  // Each weighs exp(value - peak) <= 1.

// out[t] = Penalize(logits[t], sampling, counts[t], 0)
void PenalizeAll(const float* logits, const uint16_t* counts, int count, const Sampling& sampling, float* out);

// Turns the values whose bit is clear into -infinity.
void ApplyMask(const float* values, const uint32_t* mask, int count, float* out);

void Divide(const float* values, float divisor, int count, float* out);

// values[i] += GumbelNoise(key, tokens[i])
void AddGumbelNoise(uint64_t key, const int32_t* tokens, int count, float* values);

}  // namespace winnow::cpu
