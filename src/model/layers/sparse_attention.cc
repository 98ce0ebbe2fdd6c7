#include "model/layers/sparse_attention.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

Rows Slice(const Rows& rows, int first, int count) {
  return {.count = count, .slot = rows.slot + first, .position = rows.position + first, .token = rows.token + first};
}

IndexQueries Slice(const IndexQueries& queries, size_t first) {
  return {.heads = queries.heads,
          .values = queries.values + first * queries.heads * kIndexDim,
          .weights = queries.weights + first * queries.heads};
}

template <typename T>
T* Line(T* array, int64_t row, int64_t width) {
  return array + row * width;
}

}  // namespace

SparseAttention::SparseAttention(const Stage& stage, int layer, const MlaCache& cache, LayerContext& context)
    : stage_(stage), layer_(layer), cache_(cache), context_(context) {}

void SparseAttention::Run(const Matrix& value_up) {
  if (selects_) context_.selection = activations_.selection;
  if (stage_.shard.context_ranks > 1 && !pass_.gathered) return AttendToOwnKeys(value_up);
  if (pass_.gathered) GatherCache();
  AttendToAllKeys(value_up);
}

void SparseAttention::GatherCache() {
  WINNOW_CHECK(pass_.gathered->count <= stage_.gathered_pages);
  latent_pages_ = Gather(cache_.latent, exchanged_.latent_pages);
  if (RanksKeys()) index_pages_ = Gather(cache_.index, reinterpret_cast<std::byte*>(exchanged_.index_pages));
  page_table_ = pass_.gathered->page_table;
}

std::byte* SparseAttention::Gather(const CacheArray& array, std::byte* to) {
  const ContextShard shard = stage_.shard.Context();
  const size_t bytes = pass_.gathered->count * array.page_bytes;
  const auto words = static_cast<int>(bytes / sizeof(uint32_t));
  context_.ops.Add(CopyPagesOp{{&array, 1}, pass_.gathered->pages, pass_.gathered->count, to + shard.rank * bytes});
  context_.ops.ExchangeInSubgroup(AllGatherOp{.lines = 1, .data = to, .words = words * shard.ranks, .part = words});
  return to;
}

void SparseAttention::AttendToAllKeys(const Matrix& value_up) {
  const int share = DividesRows() ? RowShare(pass_.rows.count, stage_.shard.ranks) : 0;
  const int first = stage_.shard.rank * share;
  const int count = share > 0 ? std::min(share, pass_.rows.count - first) : pass_.rows.count;
  if (selects_) {
    SelectKeys(first, count, {}, Line(activations_.selection, first, selection_width_));
    context_.selection_share = share;
  }
  MlaOp attend = Attend(first, count);
  attend.value_up = value_up;
  share > 0 ? AttendWithAllHeads(attend, share) : context_.ops.Add(attend);
}

// In a short context neighbouring rows select the same keys, and so a rank's few heads lose little.
bool SparseAttention::DividesRows() const {
  return context_.ops.HasFastLinks() && CanDivideRows(stage_, pass_.rows.count) && pass_.position_bound > 3 * top_k_;
}

// An all-to-all trades this rank's heads of every row for every head of its `share` of rows, and another trades back.
void SparseAttention::AttendWithAllHeads(MlaOp op, int share) {
  const int ranks = stage_.shard.ranks;
  const int query_width = op.heads * kKeyDim;
  const int sum_width = op.heads * kLatentDim;
  Bf16* const queries = activations_.queries;
  Bf16* const spare = activations_.partial;
  const ValueUpOp value_up{pass_.rows, spare, std::exchange(op.value_up, {}), std::exchange(op.out, spare)};
  op.heads *= ranks;

  OpList& ops = context_.ops;
  ops.Exchange(AllToAllOp{queries, spare, int64_t{share} * query_width});
  ops.Add(TransposeOp{spare, queries, ranks, share, query_width});
  ops.Add(op);
  ops.Add(TransposeOp{spare, queries, share, ranks, sum_width});
  ops.Exchange(AllToAllOp{queries, spare, int64_t{share} * sum_width});
  ops.Add(value_up);
}

// The ranks share their queries, attend with all of them, and hand back each one's sums. These are smaller than the
// queries, and take the place of those that have been shared.
void SparseAttention::AttendToOwnKeys(const Matrix& value_up) {
  const int ranks = stage_.shard.context_ranks;
  const int heads = stage_.Heads();
  const auto query_words = static_cast<int>(sizeof(Bf16) * heads * kKeyDim / sizeof(uint32_t));
  Bf16* const sums = activations_.queries;
  for (int first = 0; first < pass_.rows.count; first += kMaxExactRows) {
    const int count = std::min(kMaxExactRows, pass_.rows.count - first);
    if (selects_) SelectOwnKeys(first, count);
    context_.ops.ExchangeInSubgroup(AllGatherOp{.lines = count,
                                                .data = exchanged_.queries,
                                                .words = query_words * ranks,
                                                .part = query_words,
                                                .own = Line(activations_.queries, first, int64_t{heads} * kKeyDim)});
    MlaOp attend = Attend(first, count);
    attend.heads *= ranks;
    attend.queries = exchanged_.queries;
    attend.selection = Line(exchanged_.own_selection, first, selection_width_);
    attend.out = exchanged_.sums;
    attend.log_totals = exchanged_.log_totals;
    attend.context_ranks = ranks;
    attend.follows_queries = true;
    context_.ops.Add(attend);
    context_.ops.ExchangeInSubgroup(CombineAttentionOp{count, heads, exchanged_.sums, exchanged_.log_totals,
                                                       Line(sums, first, int64_t{heads} * kLatentDim)});
  }
  context_.ops.Add(ValueUpOp{pass_.rows, sums, value_up, activations_.attended});
}

// Each rank lists its own top-k, among which are all of the row's that it holds.
void SparseAttention::SelectOwnKeys(int first, int count) {
  const ContextShard shard = stage_.shard.Context();
  const KeyCandidates& candidates = exchanged_.candidates;
  int32_t* const selection = Line(exchanged_.own_selection, first, selection_width_);
  int32_t* const whole = HandsOnSelection() ? Line(activations_.selection, first, selection_width_) : nullptr;
  if (!RanksKeys()) {
    if (whole != nullptr) SelectKeys(first, count, {}, whole);
    return SelectKeys(first, count, shard, selection);
  }
  SelectKeys(first, count, shard, selection, candidates);
  context_.ops.ExchangeInSubgroup(AllGatherOp{.lines = count,
                                              .data = candidates.words,
                                              .words = candidates.RankWords() * shard.ranks,
                                              .part = candidates.RankWords()});
  context_.ops.Add(MergeCandidatesOp{Slice(pass_.rows, first, count), candidates, shard, selection, whole});
}

bool SparseAttention::HandsOnSelection() const {
  for (int later = layer_ + 1; later < stage_.layers.end; ++later) {
    if (!stage_.config.Kind(later).ReusesSelection()) return false;
  }
  return stage_.HandsOnSelection();
}

// For as many rows at a time as there is room for scores. The results start with row `first`.
void SparseAttention::SelectKeys(int first, int count, const ContextShard& shard, int32_t* selection,
                                 KeyCandidates candidates) {
  WINNOW_CHECK(pass_.position_bound > 0);
  const int stride = CeilDiv(std::min(pass_.position_bound, stage_.context), kPageTokens * shard.ranks) * kPageTokens;
  const size_t fitting = activations_.score_count / stride / kRowStep * kRowStep;
  const auto chunk = static_cast<int>(std::min<size_t>(fitting, pass_.rows.count));

  for (int done = 0; done < count; done += chunk) {
    const Rows rows = Slice(pass_.rows, first + done, std::min(chunk, count - done));
    if (RanksKeys()) {
      context_.ops.Add(ScoreKeysOp{.rows = rows,
                                   .queries = Slice(activations_.index_queries, first + done),
                                   .cache = reinterpret_cast<const IndexPage*>(index_pages_),
                                   .page_table = page_table_,
                                   .top_k = top_k_,
                                   .scores = activations_.scores,
                                   .stride = stride,
                                   .pass_rows = pass_.rows.count,
                                   .shard = shard});
    }
    context_.ops.Add(SelectKeysOp{.rows = rows,
                                  .scores = activations_.scores,
                                  .stride = stride,
                                  .top_k = top_k_,
                                  .selection = Line(selection, done, selection_width_),
                                  .shard = shard,
                                  .candidates = candidates,
                                  .pool = stage_.config.index_pool});
    if (candidates.words != nullptr) {
      candidates.words = Line(candidates.words, rows.count, int64_t{candidates.ranks} * candidates.RankWords());
    }
  }
}

MlaOp SparseAttention::Attend(int first, int count) const {
  const Architecture& config = stage_.config;
  return {.rows = Slice(pass_.rows, first, count),
          .heads = stage_.Heads(),
          .queries = activations_.queries,
          .selection = Line(context_.selection, first, selection_width_),
          .top_k = selection_width_,
          .cache = {latent_pages_, stage_.cache_format},
          .page_table = page_table_,
          .scale = SoftmaxScale(config.nope_dim + config.rope_dim, config.rope_scaling),
          .out = activations_.attended};
}

}  // namespace winnow
