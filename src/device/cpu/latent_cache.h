#pragma once

#include <algorithm>
#include <cstddef>

#include "device/cpu/vector_kernels.h"
#include "device/tensors.h"

// Keys on their way into and out of a latent cache of either format.
namespace winnow::cpu {

// `key` has kKeyDim values.
inline void WriteKey(const LatentCache& cache, int64_t token, const float* key) {
  std::byte* to = cache.Key(token);
  if (cache.format == CacheFormat::kBf16) return Narrow(key, 1, kKeyDim, reinterpret_cast<Bf16*>(to));
  auto& scaled = *reinterpret_cast<Fp8Key*>(to);
  for (int i = 0; i < kLatentDim; i += kKeyScaleDims) {
    const float scale = scaled.scales[i / kKeyScaleDims] = Fp8Scale(MaxMagnitude(key + i, kKeyScaleDims));
    Quantize(key + i, 1 / scale, kKeyScaleDims, scaled.latent + i);
  }
  Narrow(key + kLatentDim, 1, kRopeDim, scaled.rope);
}

// Returns a key's kKeyDim values: in the cache itself if that is BF16, and otherwise in `spare`.
inline const Bf16* ReadKey(const LatentCache& cache, const std::byte* key, Bf16* spare) {
  if (cache.format == CacheFormat::kBf16) return reinterpret_cast<const Bf16*>(key);
  const auto& scaled = *reinterpret_cast<const Fp8Key*>(key);
  for (int i = 0; i < kLatentDim; i += kKeyScaleDims) {
    Dequantize(scaled.latent + i, scaled.scales[i / kKeyScaleDims], kKeyScaleDims, spare + i);
  }
  std::copy_n(scaled.rope, kRopeDim, spare + kLatentDim);
  return spare;
}

}  // namespace winnow::cpu
