#pragma once

#include "device/cuda/kernels/gemm/gemm.h"
#include "device/mla_ops.h"

namespace winnow::cuda {

// What the projections leave for PrepareAttentionOp to finish.
struct Projections {
  const float* latent = nullptr;         // [rows, kKeyDim]
  const Bf16* queries = nullptr;         // [rows, heads, nope + kRopeDim]
  const float* index_key = nullptr;      // [rows, kIndexDim]
  const float* index_queries = nullptr;  // [rows, index heads, kIndexDim]
  const float* index_weights = nullptr;  // [rows, index heads]
};

// Norms, turns and stores the projections. Beside that, it runs a list of the narrowest products, which may be empty.
void LaunchFinishProjections(Queue& queue, const PrepareAttentionOp& op, const Projections& projections,
                             const ProductList& products);

void LaunchScoreKeys(Queue& queue, const ScoreKeysOp& op);
void LaunchScoreTiles(Queue& queue, const ScoreKeysOp& op);  // See ScoresInTiles.

// `maxima` is [min(rows, kMaxChunkedRows), kMaxScoreChunks].
void LaunchSelectKeys(Queue& queue, const SelectKeysOp& op, uint32_t* maxima);

struct AttentionParams {
  AttendOp op;
  Bf16* attended = nullptr;  // [rows, heads, kLatentDim]
  // Where attention is split:
  float* split_sums = nullptr;    // [rows, heads, splits, kLatentDim]
  float2* split_norms = nullptr;  // [rows, heads, splits] The largest score, in bits, and the sum of probabilities.
  int stages = 0;
  bool selection_is_fresh = true;  // The kernel just before may have written it.
};

// Fills `attended`.
void LaunchAttention(Queue& queue, const AttentionKernel& kernel, const AttentionParams& params);

// For many rows on Hopper. Each row brings room for the tiles of its own selection.
struct BandAttentionParams {
  AttendOp op;
  int band_rows = 0;
  Bf16* attended = nullptr;          // [rows, heads, kLatentDim]
  KeyBand* bands = nullptr;          // [rows]
  ListedTile* lists = nullptr;       // [rows, top_k / kBandTileKeys]
  BandCounters* counters = nullptr;  // They start as zeros, and the second kernel leaves them so.
};

void LaunchListBands(Queue& queue, const BandAttentionParams& params);
void LaunchBandAttention(Queue& queue, const BandAttentionParams& params);

// For few rows of many heads on Hopper.
struct ResidentAttentionParams {
  AttendOp op;
  ResidentKernel kernel;
  Bf16* attended = nullptr;  // [rows, heads, kLatentDim]
  Bf16* sums = nullptr;      // [rows, heads, ResidentPartials, kLatentDim]
  float2* norms = nullptr;   // [rows, heads, kMaxResidentSplits] As split_norms.
  bool selection_is_fresh = true;

  WINNOW_PORTABLE int Queries() const { return op.rows.count * op.value_up.shape.count; }
};

void LaunchResidentAttention(Queue& queue, const ResidentAttentionParams& params);

}  // namespace winnow::cuda
