#pragma once

#include "device/cuda/config.h"
#include "device/cuda/dispatch.h"
#include "device/cuda/stream.h"
#include "device/gqa_ops.h"

namespace winnow::cuda {

// Adds the biases, turns, and stores. `projections` is [rows, the query heads, then key heads, then value heads,
// head_dim], and only the parts that the operation needs are read.
void LaunchFinishGrouped(Queue& queue, const PrepareGroupedOp& op, const float* projections);

struct GroupedAttentionParams {
  AttendGroupedOp op;
  GroupedKernel kernel;

  // Where attention is split:
  float* split_sums = nullptr;    // [rows, heads, kPageSplits, head_dim]
  float2* split_norms = nullptr;  // [rows, heads, kPageSplits] As in AttentionParams.

  // Where it is not:
  Band* bands = nullptr;  // [rows]
  BandCounters* counters = nullptr;
};

void LaunchGroupedAttention(Queue& queue, const GroupedAttentionParams& params);

}  // namespace winnow::cuda
