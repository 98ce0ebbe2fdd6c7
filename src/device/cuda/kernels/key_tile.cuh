#pragma once

#include "device/cuda/kernels/octets.cuh"

// Gathers keys from a latent cache of any format into a tile of BF16 in shared memory. Eight threads copy each key.
// FP8 codes land in the first half of the place that their values will take, so the thread that copied them widens them
// there, with no barrier and no other memory.
namespace winnow::cuda {

inline constexpr int kKeyThreads = kAttentionWarps * kWarpSize / kTileKeys;
inline constexpr int kKeyLines = kKeyDim * sizeof(Bf16) / 128;
inline constexpr int kKeyParts = kLatentDim / kKeyScaleDims;
static_assert(kKeyThreads * sizeof(uint4) == 128 && kKeyScaleDims == 128);

// Eight values of a key. Each key orders the eighths of a 128-byte line in its own way.
__device__ inline Bf16* StagedKey(KeyTile& tile, int key, int col) { return &tile[key][col ^ (key & 7) * 8]; }

__device__ inline void PrefetchKey(const LatentCache& cache, int token) {
  const int last = static_cast<int>(LatentKeyBytes(cache.format)) - 1;
#pragma unroll
  for (int line = 0; line < kKeyLines; ++line) PrefetchToL2(cache.Key(token) + min(line * 128, last));
}

// The whole block starts to copy kTileKeys keys. A negative token's is zero.
__device__ inline void FetchKeys(const LatentCache& cache, const int32_t* tokens, KeyTile& tile) {
  const int key = threadIdx.x / kKeyThreads;
  const int piece = threadIdx.x % kKeyThreads;
  const int token = tokens[key];
  const std::byte* from = cache.Key(max(token, 0));
  const auto copy = [&](int col, int byte) { CopyAsync(StagedKey(tile, key, col), from + byte, token >= 0); };
  if (cache.format == CacheFormat::kBf16) {
    Bf16* to = StagedKey(tile, key, piece * 8);
#pragma unroll
    for (int line = 0; line < kKeyLines; ++line) CopyAsync(to + line * 64, from + piece * 16 + line * 128, token >= 0);
    return;
  }
#pragma unroll
  for (int part = 0; part < kKeyParts; ++part)
    copy(part * kKeyScaleDims + piece * 16, part * kKeyScaleDims + piece * 16);
  if (cache.format == CacheFormat::kScaledFp8) {
    copy(piece * 16 + 8, offsetof(ScaledFp8Key, scales));  // Each thread gets them in a place of its own.
    copy(kLatentDim + piece * 8, offsetof(ScaledFp8Key, rope) + piece * 16);
  } else if (piece * 16 < kRopeDim) {
    copy(kLatentDim + piece * 16, kLatentDim + piece * 16);
  }
}

// Each thread calls this once its own copies have arrived.
__device__ inline void WidenKeys(const LatentCache& cache, KeyTile& tile) {
  if (cache.format == CacheFormat::kBf16) return;
  const int key = threadIdx.x / kKeyThreads;
  const int first = threadIdx.x % kKeyThreads * 16;
  const auto octet = [&](int col) -> uint4& { return *reinterpret_cast<uint4*>(StagedKey(tile, key, col)); };
  const bool own_scales = cache.format == CacheFormat::kScaledFp8;
  const uint32_t fixed = __float_as_uint(cache.scale);
  const uint4 own = own_scales ? octet(first + 8) : uint4{fixed, fixed, fixed, fixed};
  const uint32_t scales[kKeyParts + 1] = {own.x, own.y, own.z, own.w, fixed};
#pragma unroll
  for (int part = 0; part <= kKeyParts; ++part) {
    if (part == kKeyParts && (own_scales || first >= kRopeDim)) break;
    const int col = part * kKeyScaleDims + first;
    const uint4 codes = octet(col);
    uint4 values[2] = {WidenFp8(codes.x, codes.y), WidenFp8(codes.z, codes.w)};
    if (own_scales || cache.scale != 1) {
      const auto scaled = [scale = __uint_as_float(scales[part])](uint32_t pair) {
        return PackBf16(UnpackBf16(pair).x * scale, UnpackBf16(pair).y * scale);
      };
#pragma unroll
      for (uint4& half : values) half = {scaled(half.x), scaled(half.y), scaled(half.z), scaled(half.w)};
    }
    octet(col) = values[0];
    octet(col + 8) = values[1];
  }
}

}  // namespace winnow::cuda
