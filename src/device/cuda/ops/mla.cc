#include "device/cuda/kernels/mla/mla.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "device/cuda/ops/gemms.h"
#include "device/cuda/ops/ops.h"

namespace winnow::cuda {

void Launch(Stream& stream, const Workspace& space, const PrepareMlaOp& op) {
  const MlaWeights& attention = op.attention;
  const IndexerWeights& indexer = op.indexer;
  const int rows = op.rows.count;
  const bool has_queries = op.queries != nullptr;
  const bool has_index_queries = op.index_queries.values != nullptr;
  const Normed query_latent = {space.query_latent, space.query_squares, attention.q_a.shape.rows, op.x.epsilon};

  std::vector<Gemm> gemms;
  const auto add = [&](const Matrix& matrix, const Normed& x, auto* to) {
    gemms.push_back(Linear(matrix, rows, From(x), To(to, matrix.shape.rows)));
  };
  // The longest blocks start first, and this matrix is the one that checkpoints leave in BF16.
  if (has_index_queries) add(indexer.weights_proj, op.x, space.index_weights);
  if (op.index_cache != nullptr) {
    add(indexer.wk, op.x, space.index_key);
    gemms.back().input_format = WeightFormat::kBf16;  // It is small, and every later selection depends on it.
  }
  if (op.latent_cache.keys != nullptr) add(attention.kv_a, op.x, space.latent);
  if (has_queries) {
    gemms.push_back(Linear(attention.q_a, rows, From(op.x), To({.normed = query_latent}, attention.q_a_norm, false)));
  }
  Launch(stream, space, gemms);

  gemms.clear();
  if (has_index_queries) add(indexer.wq_b, query_latent, space.index_queries);
  if (has_queries) add(attention.q_b, query_latent, space.queries);
  for (Gemm& gemm : gemms) gemm.releases_early = true;
  Launch(stream, space, gemms);

  gemms.clear();
  if (has_queries) {
    const int head_dim = attention.key_up.shape.cols + attention.RopeDim();
    gemms.push_back(PerHead(attention.key_up, rows, From(space.queries, attention.heads * head_dim, head_dim),
                            To(op.queries, attention.heads * kKeyDim, kKeyDim)));
  }
  const Projections projections = {space.latent, space.queries, space.index_key, space.index_queries,
                                   space.index_weights};
  const GemmKernel absorb = Choose(stream.gpu(), space, gemms);
  LaunchFinishProjections(stream, op, projections,
                          absorb.IsSkinny() ? ListGemms(stream.gpu(), absorb, gemms) : GemmList{});
  if (!absorb.IsSkinny()) Launch(stream, space, absorb, gemms);
}

void Launch(Stream& stream, const Workspace& /*space*/, const ScoreKeysOp& op) {
  const bool in_tiles = ScoresInTiles(stream.gpu(), std::max(op.rows.count, op.pass_rows), op.queries.heads);
  (in_tiles ? LaunchScoreTiles : LaunchScoreKeys)(stream, op);
}

void Launch(Stream& stream, const Workspace& space, const MlaOp& op, const Op* before, const Op* after) {
  // Where the kernel before writes no selection, the older keys can be gathered while it runs.
  bool selection_is_fresh = !op.follows_queries && std::get_if<PrepareMlaOp>(before) == nullptr;
  const int rows = op.rows.count;
  const int heads = op.heads;
  Bf16* const sums = op.value_up.data != nullptr ? space.attended : op.out;
  if (const int query_tile_rows = ChooseQueryTileRows(stream.gpu(), rows, heads, op.top_k)) {
    const MlaPrefillParams params = {
        op, query_tile_rows, sums, space.sparse_query_tiles, space.merged_selections, space.sparse_tile_counters};
    LaunchMergeSelections(stream, params);
    (stream.gpu().warpgroups ? LaunchSm90MlaPrefill : LaunchSm80MlaPrefill)(stream, params);
  } else if (const auto resident = ChooseMlaDecode(stream.gpu(), rows, heads, op.top_k, op.context_ranks)) {
    auto* const norms = reinterpret_cast<float2*>(space.decode_norms);
    LaunchMlaDecode(stream, {op, *resident, sums, space.decode_sums, norms, selection_is_fresh});
  } else {
    const MlaConfig kernel = ChooseMla(stream.gpu(), rows, heads, op.top_k);
    auto* const norms = reinterpret_cast<float2*>(space.split_norms);
    selection_is_fresh |= !stream.gpu().HasDependentLaunch();  // Fetching the old keys apart would gain nothing.
    LaunchMla(stream, kernel, {op, sums, space.split_sums, norms, kernel.stages, selection_is_fresh});
  }

  if (op.value_up.data != nullptr) Launch(stream, space, ValueUpOp{op.rows, sums, op.value_up, op.out}, after);
}

void Launch(Stream& stream, const Workspace& space, const ValueUpOp& op, const Op* after) {
  const int heads = op.value_up.shape.count;
  const int value_dim = op.value_up.shape.rows;
  Gemm gemm = PerHead(op.value_up, op.rows.count, From(op.sums, heads * kLatentDim, kLatentDim),
                      To(op.out, heads * value_dim, value_dim));
  gemm.releases_early = std::get_if<ProjectOp>(after) != nullptr;
  Launch(stream, space, {gemm});
}

}  // namespace winnow::cuda
