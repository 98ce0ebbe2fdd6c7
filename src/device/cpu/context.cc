#include "device/cpu/context.h"

#include <algorithm>

#include "device/cpu/gemm_kernels.h"

namespace winnow::cpu {

Workspace::Workspace(const Workload& workload, int threads, std::byte* base) {
  const auto place = [&]<typename T>(Scratch<T>& scratch, size_t lines, size_t width = 1) {
    scratch = {base == nullptr ? nullptr : reinterpret_cast<T*>(base + bytes), lines * width};
    // NOLINTNEXTLINE(bugprone-sizeof-expression): one array holds pointers.
    bytes += RoundUp(scratch.capacity * sizeof(T), size_t{256});
  };
  const size_t rows = workload.rows;

  place(live_rows, rows);
  place(inverse_rms, std::max(workload.rows, workload.logit_rows));
  place(wide_sums, rows, workload.hidden);

  place(query_latent, rows, workload.q_rank);
  place(query_squares, rows, workload.q_rank / kNormTile);
  place(query_inverse_rms, rows);
  place(query_heads, rows * workload.heads, workload.nope_dim + kRopeDim);
  place(keys, rows, kKeyDim);
  place(index_keys, rows, kIndexDim);
  place(index_queries, rows * workload.index_heads, kIndexDim);
  place(attended, rows * workload.heads, kLatentDim);
  place(gqa_projections, rows, workload.gqa.ProjectionWidth());

  place(router_logits, rows, workload.experts);
  place(chosen_weights, rows, workload.experts_per_token);
  place(shared_members, rows);
  place(expert_members, rows, workload.experts_per_token);
  place(shared_inner, rows, std::max(workload.dense_width, workload.expert_width));
  place(expert_inner, rows * workload.experts_per_token, workload.expert_width);
  place(expert_outputs, workload.experts > 0 ? rows * (workload.experts_per_token + 1) : 0, workload.hidden);

  const size_t selected = RoundUp(workload.index_top_k, kKeyGroup);
  place(selected_keys, threads, selected);
  place(attention_scores, threads, kHeadsPerTask * selected);
  const size_t candidates = Candidates::Capacity(std::max(workload.vocabulary, workload.index_top_k));
  place(candidate_values, threads, candidates);
  place(candidate_ids, threads, candidates);
  place(candidate_spare, threads, candidates);
  place(candidate_merits, size_t{1} * threads * workload.context_ranks, workload.index_top_k);
}

std::span<const int32_t> Context::LiveRows(const Rows& rows) const {
  int32_t* live = workspace.live_rows.Take(rows.count);
  size_t count = 0;
  for (int row = 0; row < rows.count; ++row) {
    if (rows.slot[row] >= 0) live[count++] = row;
  }
  return {live, count};
}

}  // namespace winnow::cpu
