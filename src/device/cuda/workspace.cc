#include "device/cuda/workspace.h"

#include <algorithm>

namespace winnow::cuda {
namespace {

// Fewer rows may have more of them.
size_t MostMlaDecodePartials(const Gpu& gpu, const Workload& workload) {
  int most = 0;
  for (int rows = 1; rows <= std::min(workload.rows, kMaxExactRows); ++rows) {
    const auto kernel = ChooseMlaDecode(gpu, rows, workload.heads, workload.index_top_k);
    if (!kernel) return 0;
    most = std::max(most, rows * workload.heads * MlaDecodePartials(kernel->whole_runs));
  }
  return most;
}

}  // namespace

int MaxExpertGroups(int choices, int experts, int group_size) {
  return std::min(choices, experts + choices / group_size);
}

Workspace LayOutWorkspace(const Gpu& gpu, const Workload& workload, std::byte* memory) {
  Workspace space;
  size_t next = 0;
  const auto take = [&]<typename T>(T*& array, size_t count) {
    array = memory != nullptr ? reinterpret_cast<T*>(memory + next) : nullptr;
    next += RoundUp<size_t>(count * sizeof(T), 256);
    space.bytes = std::max(space.bytes, next);
  };
  take(space.finished_blocks, 1);
  take(space.inner_tiles, kMaxChainedGroups);
  take(space.sparse_tile_counters, 1);
  take(space.row_scales, std::max(workload.rows, workload.logit_rows));
  // Enough for the GEMMs that need it most, whose outputs are about as many as `hidden` and have all their splits.
  space.partial_floats = size_t{12} * workload.hidden * RoundUp(std::min(workload.rows, kMaxExactRows), kMmaRows);
  take(space.partial_sums, space.partial_floats);
  if (gpu.fp4_cores && workload.fp4_activations) take(space.fp4_memory, kFp4ScratchBytes + kFp4StagingBytes);

  // Each operation's arrays start here again: its first kernel writes only after the last operation has finished.
  const size_t start = next;
  const size_t rows = workload.rows;
  take(space.query_latent, rows * workload.q_rank);
  take(space.query_squares, rows * workload.q_rank / kNormTile);
  take(space.latent, rows * kKeyDim);
  take(space.queries, rows * workload.heads * (workload.nope_dim + kRopeDim));
  take(space.index_key, rows * kIndexDim);
  take(space.index_queries, rows * workload.index_heads * kIndexDim);
  take(space.index_weights, rows * workload.index_heads);

  next = start;
  take(space.chunk_maxima, std::min<size_t>(rows, kMaxChunkedRows) * kMaxScoreChunks);

  next = start;
  const size_t split_rows = std::min(workload.rows, MaxSplitRows(std::max(workload.heads, 1)));
  const size_t splits = split_rows * workload.heads * CeilDiv(workload.index_top_k, SplitKeys(workload.heads));
  take(space.attended, rows * workload.heads * kLatentDim);
  const size_t after_attended = next;
  take(space.split_sums, splits * kLatentDim);
  take(space.split_norms, splits * 2);
  if (workload.heads > 0 && ChooseQueryTileRows(gpu, workload.rows, workload.heads, workload.index_top_k) > 0) {
    take(space.sparse_query_tiles, rows);
    take(space.merged_selections, rows * CeilDiv(workload.index_top_k, kPrefillTileKeys));
  }
  next = after_attended;
  const size_t partials = MostMlaDecodePartials(gpu, workload);
  take(space.decode_sums, partials * kLatentDim);
  take(space.decode_norms,
       partials > 0 ? std::min<size_t>(rows, kMaxExactRows) * workload.heads * kMaxDecodeSplits * 2 : 0);

  next = start;
  const GqaHeads& gqa = workload.gqa;
  take(space.gqa_projections, rows * gqa.ProjectionWidth());

  next = start;
  const size_t gqa_rows = std::min(workload.rows, MaxGqaSplitRows(std::max(gqa.heads, 1)));
  take(space.gqa_sums, gqa_rows * gqa.heads * kPageSplits * gqa.head_dim);
  take(space.gqa_norms, 2 * gqa_rows * gqa.heads * kPageSplits);
  take(space.query_tiles, rows);
  take(space.query_tile_counters, 1);

  next = start;
  const int choices = workload.rows * workload.experts_per_token;
  const size_t pairs = rows + choices;
  const size_t groups = MaxExpertGroups(choices, workload.experts, kMmaRows);
  take(space.router_logits, rows * ChooseRouterSlices(workload.hidden) * RoundUp(workload.experts, 4));
  take(space.expert_weights, choices);
  take(space.group_experts, groups);
  take(space.group_pairs, groups * kSm80Rows);
  take(space.group_count, 1);
  take(space.inner, std::max(pairs * workload.expert_width, rows * workload.dense_width));
  take(space.expert_outputs, pairs * workload.hidden);

  next = start;
  take(space.partial_samples,
       static_cast<size_t>(workload.logit_rows) * CeilDiv(workload.vocabulary, kPartialSampleTokens));
  return space;
}

}  // namespace winnow::cuda
