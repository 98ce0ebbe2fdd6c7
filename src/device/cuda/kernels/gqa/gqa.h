#pragma once

#include "device/cuda/config.h"
#include "device/cuda/dispatch.h"
#include "device/cuda/stream.h"
#include "device/gqa_ops.h"

namespace winnow::cuda {

// Adds the biases, rotates, and stores. `projections` is [rows, the query heads, then key heads, then value heads,
// head_dim], and only the parts that the operation needs are read.
void LaunchFinishGqaProjections(Stream& stream, const PrepareGqaOp& op, const float* projections);

struct GqaParams {
  GqaOp op;
  GqaKernel kernel;

  // Where attention is split:
  float* split_sums = nullptr;    // [rows, heads, kPageSplits, head_dim]
  float2* split_norms = nullptr;  // [rows, heads, kPageSplits] As in MlaParams.

  // Where it is not:
  QueryTile* query_tiles = nullptr;  // [rows]
  QueryTileCounters* counters = nullptr;
};

void LaunchGqa(Stream& stream, const GqaParams& params);

}  // namespace winnow::cuda
