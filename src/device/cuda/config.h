#pragma once

#include <cstddef>
#include <cstdint>

#include "device/recurrent_ops.h"
#include "device/tensors.h"

// Tile sizes and shared-memory budgets, which the kernels and the dispatch table share.
namespace winnow::cuda {

inline constexpr int kWarpSize = 32;

// What one block may use on the smallest GPU that we support.
inline constexpr size_t kPortableSharedBytes = size_t{99} * 1024;

// Weights are packed in units of 16 outputs by 64 inputs. A tile is the row of units that makes those 16 outputs.
inline constexpr int kTileRows = 16;
inline constexpr int kUnitCols = kColumnStep;
inline constexpr int kMmaRows = 8;  // The activation rows in one MMA.
inline constexpr int kFp4Group = 16;
static_assert(kTileRows == kNormTile);

WINNOW_PORTABLE constexpr int UnitBytes(WeightFormat format) {
  return kTileRows * kUnitCols * BitsPerWeight(format) / 8;
}

// Skinny GEMMs: each warp streams its weights through a ring of its own.
inline constexpr int kSkinnyWarps = 8;
inline constexpr int kSkinnyBlocks = 4;  // For which a multiprocessor has registers.
inline constexpr int kRingCodeBytes = 4 * 1024;
inline constexpr int kRingBytes = kRingCodeBytes + 256;
inline constexpr int kSecondRecordsBytes = 512;  // More, for a ring that two tiles share.
inline constexpr int kMaxRingStages = 4;

// After the rings comes what the epilogue needs, and more for each of its passes that gets ready before the loop.
inline constexpr int kMaxEarlyPasses = 2;
inline constexpr size_t kEpilogueBytes = 128;
inline constexpr size_t kEarlyPassBytes = 2560;

WINNOW_PORTABLE constexpr int RingStages(int unit_bytes) {
  return kRingCodeBytes / unit_bytes < kMaxRingStages ? kRingCodeBytes / unit_bytes : kMaxRingStages;
}

// Where a row's activations start in a ring. Neighbours start in different halves of the banks.
WINNOW_PORTABLE constexpr int RingRowStart(int row) {
  return int{sizeof(Bf16)} * kUnitCols * kMaxRingStages * row + (row + 1) / 2 * 64;
}

WINNOW_PORTABLE constexpr size_t SkinnyWarpBytes(int rows) {
  return kRingBytes + RoundUp(RingRowStart(rows - 1) + RingRowStart(1) - 64, 128);
}

// sm80 GEMMs: a block makes 128 outputs for 64 rows, or 256 for 32.
inline constexpr int kSm80WarpTiles = 2;
inline constexpr int kSm80Rows = 64;
inline constexpr size_t kSm80SharedBytes = size_t{97} * 1024;

WINNOW_PORTABLE constexpr int Sm80Warps(int rows) { return 4 * kSm80Rows / rows; }

// sm80 large-M GEMMs: a block makes 256 outputs. Two blocks have room for an average expert's rows in a pass of 8,192.
inline constexpr int kSm80LargeMTiles = 16;
inline constexpr int kSm80LargeMRows = 144;

// Small-M jobs, on Hopper: 256 outputs of up to 64 rows.
inline constexpr int kSmallMTiles = 16;
inline constexpr int kSmallMRows = 64;
inline constexpr int kSmallMCommonBytes = 13'312;  // Beside the stages.

// Large-M jobs: 128 outputs of some rows, which the tensor cores take in multiples of 16. One instruction takes 256. A
// job may have a few more, since a pass of 8,192 rows gives that many to an average expert.
inline constexpr int kLargeMTiles = 8;
inline constexpr int kLargeMWholeRows = 256;
inline constexpr int kLargeMRows = 288;
inline constexpr int kJobRowStep = 16;
inline constexpr int kMaxJobStages = 12;
inline constexpr int kMaxRecordBytes = 96;
inline constexpr int kLargeMCommonBytes = 22'528;  // Beside the stages.

// With FP8 activations a stage has two units, and so the bytes of one in BF16.
inline constexpr int kFp8StageCols = 2 * kUnitCols;

// A library takes an expert's rows in groups, and as many groups at a time as there is room for.
inline constexpr int kLibraryGroupRows = 512;
inline constexpr int kMaxLibraryGroups = 128;
inline constexpr size_t kLibraryStagingBytes = size_t{512} << 20;
inline constexpr size_t kLibraryScratchBytes = size_t{1} << 20;

// A slice has room for one of two numbers of logits, so that the router finds them at constant offsets.
constexpr int RouterStride(int experts) { return experts <= kMaxExperts / 2 ? kMaxExperts / 2 : kMaxExperts; }

inline constexpr int kMaxRouterSlices = 8;
inline constexpr int kMaxSlicedRows = 2048;  // More make enough large-M jobs by themselves.

// Those of up to kMmaRows rows, and the shared expert.
inline constexpr int kMaxChainedGroups = kMmaRows * kMaxExpertsPerToken + 1;

// The experts' fused down GEMM: a warp for each of one row's experts, and a tile of results for every choice.
inline constexpr int kMaxDownWarps = 9;

constexpr size_t DownSharedBytes(int warps, int rows, int pairs) {
  return SkinnyWarpBytes(rows) * warps + sizeof(float) * kTileRows * pairs;
}

// Attention takes the selection in splits, which it combines in order, and a split in tiles.
inline constexpr int kAttentionWarps = 8;
inline constexpr int kTileKeys = 32;
inline constexpr int kKeyQuarters = 4;  // Warps that share one query-key GEMM.

inline constexpr int kMaxKeyStages = 4;

// Few heads make few blocks for a split, so they get shorter ones.
WINNOW_PORTABLE constexpr int SplitKeys(int heads) { return heads <= 16 ? 64 : 128; }

// A tile's 128-byte lines are swizzled, and the rows below are padded, against bank conflicts.
using KeyTile = Bf16[kTileKeys][kKeyDim];

// It follows a ring of KeyTiles, and is followed by the cache index of each key that the block attends to.
template <int kHeads>
struct AttentionShared {
  float scores[kKeyQuarters][kHeads][kTileKeys + 4];
  Bf16 probabilities[kHeads][kTileKeys + 8];
  float decay[kHeads];        // Of the split's sum so far, at this tile.
  float combiner[3][kHeads];  // At a split's end: the factors of the earlier splits and of this one, and 1 / the total.
};

constexpr size_t AttentionSharedBytes(int head_tiles, int stages, int keys) {
  return sizeof(KeyTile) * stages + sizeof(AttentionShared<kMmaRows>) * head_tiles +
         sizeof(int32_t) * RoundUp(keys, kTileKeys);
}

// On Hopper, a block holds a whole split for many heads. The splits are dealt out to runs, which are combined apart.
inline constexpr int kDecodeSplitKeys = 128;
inline constexpr int kMaxDecodeSplits = 16;
inline constexpr int kSplitRuns = 4;

// The sums that blocks leave for each head.
WINNOW_PORTABLE constexpr int MlaDecodePartials(bool whole_runs) { return whole_runs ? kSplitRuns : kMaxDecodeSplits; }

// GQA deals a sequence's pages out to splits. A block has two pages of one head in shared memory.
inline constexpr int kPageSplits = 32;
inline constexpr int kBlockQueries = 64;

// Rows that GQA takes together. See QueryTileRows.
struct QueryTile {
  int32_t first_row;
  int32_t rows;
};

struct QueryTileCounters {
  int32_t query_tiles;
  int32_t claimed_jobs;
};

// Latent attention for many rows takes those of one sequence, among a few neighbours, together.
inline constexpr int kMaxQueryTileRows = 8;
inline constexpr int kMaxPrefillTopK = 2560;
inline constexpr int kPrefillTileKeys = 64;

struct alignas(16) ListedTile {
  int32_t tokens[kPrefillTileKeys];   // Cache indices.
  uint64_t masks[kMaxQueryTileRows];  // Those of them that each row selects.
};

struct alignas(16) SparseQueryTile {
  int32_t first_row;   // Of the neighbours.
  uint32_t members;    // A bit for each of them.
  int32_t first_tile;  // Of the union of the members' selections.
  int32_t tiles;
};

// Top-k cuts long rows of scores into chunks, unless there are rows enough to fill the GPU.
inline constexpr int kMaxScoreChunks = 32768;
inline constexpr int kMaxChunkedRows = 256;

// Static shared memory, which the kernels keep under this, counts towards a block's limit too.
inline constexpr size_t kStaticSharedBytes = 1024;
inline constexpr size_t kPortableDynamicBytes = kPortableSharedBytes - kStaticSharedBytes;

static_assert((SkinnyWarpBytes(kMmaRows) + kSecondRecordsBytes) * kSkinnyWarps + kEpilogueBytes +
                  kMaxEarlyPasses * kEarlyPassBytes <=
              kPortableDynamicBytes);
static_assert(kSm80SharedBytes <= kPortableDynamicBytes);
static_assert(DownSharedBytes(kMaxDownWarps, kMmaRows, (kMaxExpertsPerToken + 1) * kMmaRows) <= kPortableDynamicBytes);
static_assert(AttentionSharedBytes(2, 2, 2048) <= kPortableDynamicBytes);

// Chunked KDA divides keys by their decay since the chunk began, which must therefore stay within the range of a float.
inline constexpr int kKdaChunkTokens = 16;
inline constexpr float kLeastKdaChunkLogDecay = -80;

// What one head needs of a chunk, besides the state. Rows are tokens, and are padded against bank conflicts. Queries
// and keys have unit length before their decay.
struct alignas(16) KdaChunk {
  using Tile = Bf16[kKdaChunkTokens][kKdaDim + 8];
  using Square = Bf16[kKdaChunkTokens][kKdaChunkTokens + 8];

  Tile queries;  // These two are decayed from the chunk's start...
  Tile keys;
  Tile end_keys;  // ...and these up to its end.
  Tile values;
  Square scores;         // Of each query and the keys up to it, decayed in between.
  Square inverse;        // (I + diag(beta) A)^-1 diag(beta), where A is the same for each key and those before it.
  float decay[kKdaDim];  // Over the whole chunk.
};

}  // namespace winnow::cuda
