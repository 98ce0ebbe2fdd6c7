#pragma once

#include "device/cuda/kernels/quant/convert.cuh"

// Gathers keys from a latent cache of either format into a tile of BF16 in shared memory. Eight threads copy each key.
// FP8 codes land in the first of the two lines that their values will take, so the warp that copied them widens them
// there, with no other memory. Eight threads' copies make one request only if they land in one line.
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

// One of the threads that copy a key. Its places repeat from line to line, which the compiler would not see.
struct KeyPiece {
  int key = threadIdx.x / kKeyThreads;
  int index = threadIdx.x % kKeyThreads;

  __device__ uint4& Octet(KeyTile& tile, int line, int octet) const {
    return reinterpret_cast<uint4*>(StagedKey(tile, key, octet * kOctet))[line * kKeyThreads];
  }
};

// The whole block starts to copy kTileKeys keys, each thread that of its KeyPiece. A negative token's is zero.
__device__ inline void FetchKeys(const LatentCache& cache, int token, KeyTile& tile) {
  const KeyPiece piece;
  const std::byte* key = cache.Key(max(token, 0));
  const std::byte* from = key + piece.index * sizeof(uint4);
  const auto copy = [&](int line, const std::byte* source) {
    CopyAsync(&piece.Octet(tile, line, piece.index), source, token >= 0);
  };
  if (cache.format == CacheFormat::kBf16) {
#pragma unroll
    for (int line = 0; line < kKeyLines; ++line) copy(line, from + line * 128);
    return;
  }
#pragma unroll
  for (int part = 0; part < kKeyParts; ++part) copy(2 * part, from + part * kKeyScaleDims);
  copy(1, key + offsetof(Fp8Key, scales));  // Each thread gets them in a place of its own.
  copy(2 * kKeyParts, from + offsetof(Fp8Key, rope));
}

// A whole warp calls this once its copies have arrived. Only threads that are `wanted` widen their key.
__device__ inline void WidenKeys(const LatentCache& cache, KeyTile& tile, bool wanted = true) {
  if (cache.format == CacheFormat::kBf16) return;
  const KeyPiece piece;
  const auto own = std::bit_cast<float4>(piece.Octet(tile, 1, piece.index));
  const float scales[kKeyParts] = {own.x, own.y, own.z, own.w};
  uint4 codes[kKeyParts];
#pragma unroll
  for (int part = 0; part < kKeyParts; ++part) codes[part] = piece.Octet(tile, 2 * part, piece.index);
  __syncwarp();

  const bool swapped = piece.index >= kKeyThreads / 2;  // Those of a part's second line take the other banks first.
  WithFp8Widener(wanted ? fmaxf(fmaxf(own.x, own.y), fmaxf(own.z, own.w)) : 0, [&](auto widen) {
    if (!wanted) return;
#pragma unroll
    for (int part = 0; part < kKeyParts; ++part) {
      const auto store = [&](int octet, uint32_t first, uint32_t second) {
        piece.Octet(tile, 2 * part, 2 * piece.index + octet) = widen(first, second, widen.Factors(scales[part]));
      };
      const uint4 its = codes[part];
      store(swapped, swapped ? its.z : its.x, swapped ? its.w : its.y);
      store(!swapped, swapped ? its.x : its.z, swapped ? its.y : its.w);
    }
  });
}

}  // namespace winnow::cuda
