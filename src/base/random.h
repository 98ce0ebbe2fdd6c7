#pragma once

#include <cstdint>

#include "base/numeric.h"

// Counter-based random numbers: a value depends on its key and index alone, on every device.
namespace winnow {

// The finaliser of MurmurHash3.
WINNOW_PORTABLE uint32_t Mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

// An independent key for each `part`, by SplitMix64.
WINNOW_PORTABLE uint64_t DeriveKey(uint64_t key, uint64_t part) {
  uint64_t x = key + (part + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// Uses only 32-bit arithmetic, which every SIMD target has.
WINNOW_PORTABLE uint32_t RandomBits(uint64_t key, uint32_t index) {
  return Mix32(Mix32(index ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32));
}

// Close to normal, with mean 0 and deviation 1, and bounded by 3.5: the sum of four random bytes.
WINNOW_PORTABLE float RandomNormal(uint64_t key, uint64_t index) {
  const uint32_t bits = RandomBits(key + (index >> 32), static_cast<uint32_t>(index));
  const uint32_t sum = (bits & 0xFF) + ((bits >> 8) & 0xFF) + ((bits >> 16) & 0xFF) + (bits >> 24);
  return (static_cast<float>(sum) - 510.0F) * (1.0F / 147.8F);
}

}  // namespace winnow
