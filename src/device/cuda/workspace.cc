#include "device/cuda/workspace.h"

#include <algorithm>

namespace winnow::cuda {
namespace {

// Fewer rows may have more of them.
size_t MostResidentPartials(const Gpu& gpu, const Workload& workload) {
  int most = 0;
  for (int rows = 1; rows <= std::min(workload.rows, kMaxExactRows); ++rows) {
    const auto kernel = ChooseResidentAttention(gpu, rows, workload.heads, workload.index_top_k);
    if (!kernel) return 0;
    most = std::max(most, rows * workload.heads * ResidentPartials(kernel->whole_runs));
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
  take(space.key_band_counters, 1);
  take(space.row_scales, std::max(workload.rows, workload.logit_rows));
  // Enough for the products that need it most, whose outputs are about as many as `hidden` and have all their splits.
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
  if (workload.heads > 0 && ChooseBandRows(gpu, workload.rows, workload.heads, workload.index_top_k) > 0) {
    take(space.key_bands, rows);
    take(space.band_lists, rows * CeilDiv(workload.index_top_k, kBandTileKeys));
  }
  next = after_attended;
  const size_t partials = MostResidentPartials(gpu, workload);
  take(space.resident_sums, partials * kLatentDim);
  take(space.resident_norms,
       partials > 0 ? std::min<size_t>(rows, kMaxExactRows) * workload.heads * kMaxResidentSplits * 2 : 0);

  next = start;
  const GroupedHeads& grouped = workload.grouped;
  take(space.grouped_projections, rows * grouped.ProjectionWidth());

  next = start;
  const size_t grouped_rows = std::min(workload.rows, MaxGroupedSplitRows(std::max(grouped.heads, 1)));
  take(space.grouped_sums, grouped_rows * grouped.heads * kPageSplits * grouped.head_dim);
  take(space.grouped_norms, 2 * grouped_rows * grouped.heads * kPageSplits);
  take(space.bands, rows);
  take(space.band_counters, 1);

  next = start;
  const int choices = workload.rows * workload.experts_per_token;
  const size_t pairs = rows + choices;
  const size_t groups = MaxExpertGroups(choices, workload.experts, kMmaRows);
  take(space.router_logits, rows * ChooseRouterSlices(workload.hidden) * RoundUp(workload.experts, 4));
  take(space.expert_weights, choices);
  take(space.group_experts, groups);
  take(space.group_pairs, groups * kWideRows);
  take(space.group_count, 1);
  take(space.inner, std::max(pairs * workload.expert_width, rows * workload.dense_width));
  take(space.expert_outputs, pairs * workload.hidden);

  next = start;
  take(space.proposals, static_cast<size_t>(workload.logit_rows) * CeilDiv(workload.vocabulary, kProposalTokens));
  return space;
}

}  // namespace winnow::cuda
