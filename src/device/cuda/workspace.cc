#include "device/cuda/workspace.h"

#include <algorithm>

namespace winnow::cuda {
namespace {

// What the kernels of MlaOp need room for.
struct MlaSizes {
  size_t splits = 0;  // Of all heads.
  size_t tiled_rows = 0;
  size_t decode_partials = 0;
  size_t decode_queries = 0;

  // Fewer rows may need more.
  void Cover(const Gpu& gpu, int most_rows, int heads, int top_k) {
    if (heads == 0) return;
    const size_t split_rows = std::min(most_rows, MaxSplitRows(heads));
    splits = std::max(splits, split_rows * heads * CeilDiv(top_k, SplitKeys(heads)));
    if (ChooseQueryTileRows(gpu, most_rows, heads, top_k) > 0) tiled_rows = std::max<size_t>(tiled_rows, most_rows);
    for (int rows = 1; const auto kernel = ChooseMlaDecode(gpu, rows, heads, top_k); ++rows) {
      const size_t queries = static_cast<size_t>(rows) * heads;
      decode_queries = std::max(decode_queries, queries);
      decode_partials = std::max(decode_partials, queries * MlaDecodePartials(kernel->whole_runs));
      if (rows == most_rows) break;
    }
  }
};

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
  if (workload.fp8_activations && SuitsWarpgroups(gpu, workload.rows)) {
    const int lines = workload.experts_per_token + 2;  // Those of Workspace::inner, and the shared expert's again.
    const size_t cols = std::max(
        {workload.hidden, workload.q_rank, workload.project_cols, workload.dense_width, lines * workload.expert_width});
    take(space.fp8_inputs, cols * workload.rows);
    take(space.fp8_scales, static_cast<size_t>(lines) * workload.rows);
  }
  space.library_formats = ChooseLibraryFormats(gpu, workload);
  if (space.library_formats.Any()) take(space.library_memory, kLibraryScratchBytes + kLibraryStagingBytes);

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
  MlaSizes mla;
  for (const int shares : {1, workload.row_shares}) {
    mla.Cover(gpu, std::min(workload.rows, RowShare(workload.rows, shares)), workload.heads * shares,
              workload.index_top_k);
  }
  mla.Cover(gpu, std::min(workload.rows, kMaxExactRows), workload.heads * workload.context_ranks, workload.index_top_k);
  take(space.attended, rows * workload.heads * kLatentDim);
  const size_t after_attended = next;
  take(space.split_sums, mla.splits * kLatentDim);
  take(space.split_norms, mla.splits * 2);
  take(space.sparse_query_tiles, mla.tiled_rows);
  take(space.merged_selections, mla.tiled_rows * CeilDiv(workload.index_top_k, kPrefillTileKeys));
  next = after_attended;
  take(space.decode_sums, mla.decode_partials * kLatentDim);
  take(space.decode_norms, mla.decode_queries * kMaxDecodeSplits * 2);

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
  take(space.kda_chunks, rows > kMaxExactRows ? CeilDiv<size_t>(rows, kKdaChunkTokens) * workload.kda_heads : 0);

  next = start;
  const int choices = workload.rows * workload.experts_per_token;
  const size_t pairs = rows + choices;
  const size_t groups = MaxExpertGroups(choices, workload.experts, kMmaRows);
  take(space.router_logits,
       workload.experts > 0 ? rows * ChooseRouterSlices(workload.hidden) * RouterStride(workload.experts) : 0);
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
