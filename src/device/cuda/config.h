#pragma once

#include <cstddef>

#include "device/tensors.h"

// Tile sizes and shared-memory budgets, which the kernels and the routing table share.
namespace winnow::cuda {

inline constexpr int kWarpSize = 32;

// What one block may use on the smallest GPU that we support.
inline constexpr size_t kPortableSharedBytes = size_t{99} * 1024;

// Weights are packed in units of 16 outputs by 64 inputs. A tile is the row of units that makes those 16 outputs.
inline constexpr int kTileRows = 16;
inline constexpr int kUnitCols = kColumnStep;
inline constexpr int kMmaRows = 8;  // The activation rows in one tensor-core product.
inline constexpr int kUnitScaleBytes = 8;
static_assert(kTileRows == kNormTile);

constexpr int UnitBytes(WeightFormat format) { return kTileRows * kUnitCols * BitsPerWeight(format) / 8; }

// Narrow products: each warp streams its weights through a ring of its own.
inline constexpr int kNarrowWarps = 8;
inline constexpr int kRingCodeBytes = 6 * 1024;  // For each tile that a warp holds.
inline constexpr int kRingBytes = kRingCodeBytes + 128;

constexpr size_t NarrowSharedBytes(int tiles) { return size_t{kRingBytes} * kNarrowWarps * tiles; }

// Wide products: a block makes 128 outputs for 64 rows.
inline constexpr int kWideWarps = 4;
inline constexpr int kWideWarpTiles = 2;
inline constexpr int kWideTiles = kWideWarps * kWideWarpTiles;
inline constexpr int kWideRows = 64;
inline constexpr size_t kWideSharedBytes = size_t{97} * 1024;

inline constexpr int kMaxRouterSlices = 8;

// The experts' down product for few rows: a warp for each of one row's experts, and BF16 results for every choice.
inline constexpr int kMaxDownWarps = 9;
inline constexpr int kMaxNarrowExpertRows = 64;

constexpr size_t DownSharedBytes(int warps, int pairs) {
  return size_t{kRingBytes} * warps + sizeof(Bf16) * kTileRows * pairs;
}

// Attention takes the selection in splits, which it folds together in order, and a split in tiles.
inline constexpr int kAttentionWarps = 8;
inline constexpr int kTileKeys = 32;
inline constexpr int kSplitKeys = 128;
inline constexpr int kKeyQuarters = 4;  // Warps that share one query-key product.

// Keys are swizzled and other rows padded, so that the tensor cores' loads and stores meet no bank conflict.
template <int kHeads>
struct AttentionShared {
  Bf16 keys[2][kTileKeys][kKeyDim];
  float scores[kKeyQuarters][kHeads][kTileKeys + 4];
  Bf16 probabilities[kHeads][kTileKeys + 8];
  float decay[kHeads];    // Of the split's sum so far, at this tile.
  float fold[3][kHeads];  // At a split's end: the factors of the earlier splits and of this one, and 1 / the total.
  // Followed by the cache index of each key that the block attends to.
};

constexpr size_t AttentionSharedBytes(int head_tiles, int keys) {
  const size_t fixed = head_tiles == 1   ? sizeof(AttentionShared<8>)
                       : head_tiles == 2 ? sizeof(AttentionShared<16>)
                                         : sizeof(AttentionShared<32>);
  return fixed + sizeof(int32_t) * RoundUp(keys, kSplitKeys);
}

// Top-k cuts long rows of scores into chunks, unless there are rows enough to fill the GPU.
inline constexpr int kMaxScoreChunks = 32768;
inline constexpr int kMaxChunkedRows = 256;

// The sampler first reduces each part of the vocabulary to a summary.
inline constexpr int kSamplerPartTokens = 2048;

// Static shared memory, which the kernels keep under this, counts towards a block's limit too.
inline constexpr size_t kStaticSharedBytes = 1024;
inline constexpr size_t kPortableDynamicBytes = kPortableSharedBytes - kStaticSharedBytes;

static_assert(NarrowSharedBytes(2) <= kPortableDynamicBytes);
static_assert(kWideSharedBytes <= kPortableDynamicBytes);
static_assert(DownSharedBytes(kMaxDownWarps, kMaxNarrowExpertRows*(kMaxExpertsPerToken + 1)) <= kPortableDynamicBytes);
static_assert(AttentionSharedBytes(2, 2048) <= kPortableDynamicBytes);

}  // namespace winnow::cuda
