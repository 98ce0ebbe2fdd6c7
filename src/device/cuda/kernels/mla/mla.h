#pragma once

#include "device/cuda/kernels/gemm/gemm.h"
#include "device/mla_ops.h"

namespace winnow::cuda {

// What the projections leave for PrepareMlaOp to finish.
struct Projections {
  const float* latent = nullptr;         // [rows, kLatentDim + RopeDim()]
  const Bf16* queries = nullptr;         // [rows, heads, nope + RopeDim()]
  const float* index_key = nullptr;      // [rows, kIndexDim]
  const float* index_queries = nullptr;  // [rows, index heads, kIndexDim]
  const float* index_weights = nullptr;  // [rows, index heads]
};

// Norms, rotates and stores the projections. Beside that, it runs a list of skinny GEMMs, which may be empty.
void LaunchFinishProjections(Stream& stream, const PrepareMlaOp& op, const Projections& projections,
                             const GemmList& gemms);

void LaunchScoreKeys(Stream& stream, const ScoreKeysOp& op);
void LaunchScoreTiles(Stream& stream, const ScoreKeysOp& op);  // See ScoresInTiles.

// `maxima` is [min(rows, kMaxChunkedRows), kMaxScoreChunks].
void LaunchSelectKeys(Stream& stream, const SelectKeysOp& op, uint32_t* maxima);
void LaunchMergeCandidates(Stream& stream, const MergeCandidatesOp& op);
void LaunchShardSelection(Stream& stream, const ShardSelectionOp& op);

struct MlaParams {
  MlaOp op;
  Bf16* attended = nullptr;  // [rows, heads, kLatentDim]
  // Where attention is split:
  float* split_sums = nullptr;    // [rows, heads, splits, kLatentDim]
  float2* split_norms = nullptr;  // [rows, heads, splits] The largest score, in bits, and the sum of probabilities.
  int stages = 0;
  bool selection_is_fresh = true;  // The kernel just before may have written it.
};

// Fills `attended`.
void LaunchMla(Stream& stream, const MlaConfig& kernel, const MlaParams& params);

// For many rows. Each row brings room for the tiles of its own selection.
struct MlaPrefillParams {
  MlaOp op;
  int query_tile_rows = 0;
  Bf16* attended = nullptr;                // [rows, heads, kLatentDim]
  SparseQueryTile* query_tiles = nullptr;  // [rows]
  ListedTile* lists = nullptr;             // [rows, top_k / kPrefillTileKeys]
  QueryTileCounters* counters = nullptr;   // They start as zeros, and the second kernel leaves them so.
};

void LaunchMergeSelections(Stream& stream, const MlaPrefillParams& params);
void LaunchSm80MlaPrefill(Stream& stream, const MlaPrefillParams& params);
void LaunchSm90MlaPrefill(Stream& stream, const MlaPrefillParams& params);

// For few rows of many heads on Hopper.
struct MlaDecodeParams {
  MlaOp op;
  MlaDecodeConfig kernel;
  Bf16* attended = nullptr;  // [rows, heads, kLatentDim]
  Bf16* sums = nullptr;      // [rows, heads, MlaDecodePartials, kLatentDim]
  float2* norms = nullptr;   // [rows, heads, kMaxDecodeSplits] As split_norms.
  bool selection_is_fresh = true;

  WINNOW_PORTABLE int Queries() const { return op.rows.count * op.heads; }
};

void LaunchMlaDecode(Stream& stream, const MlaDecodeParams& params);

}  // namespace winnow::cuda
