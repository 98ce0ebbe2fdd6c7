// Multi-head latent attention (MLA) with DeepSeek's sparse attention: an indexer selects the keys of each row. Ranks
// divide the heads. Each holds the whole indexer and the whole cache, so all of them select alike. In a large pass they
// divide the indexer and the attention itself by rows instead, so that no rank repeats another's work.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "model/layers/sublayer.h"

namespace winnow {
namespace {

// So that the cache's size is proportional to its pages.
static_assert(kPageTokens * kKeyDim % Arena::kAlignment == 0 && kPageTokens * sizeof(Fp8Key) % Arena::kAlignment == 0 &&
              sizeof(IndexPage) % Arena::kAlignment == 0);

Rows Slice(const Rows& rows, int first, int count) {
  return {.count = count, .slot = rows.slot + first, .position = rows.position + first, .token = rows.token + first};
}

IndexQueries Slice(const IndexQueries& queries, size_t first) {
  return {.heads = queries.heads,
          .values = queries.values + first * queries.heads * kIndexDim,
          .weights = queries.weights + first * queries.heads};
}

class Mla final : public Attention {
 public:
  using Attention::Attention;

  void CheckSizes(const SizeCheck& check) const override {
    check.Equals("kv_lora_rank", config_.latent_dim, kLatentDim);
    check.Equals("qk_rope_head_dim", config_.rope_dim, kRopeDim);
    check.Equals("index_head_dim", config_.index_dim, kIndexDim);
    check.AtMost("index_n_heads", config_.index_heads, kMaxIndexHeads);
    check.IsAligned("q_lora_rank", config_.q_rank);
    check.IsAligned("qk_nope_head_dim", config_.nope_dim);
    check.IsAligned("v_head_dim", config_.value_dim);
  }

  void Require(ScratchSizes& sizes) const override {
    sizes.RequireAttention(stage_.Heads() * kKeyDim, stage_.Heads() * config_.value_dim);
    sizes.workload.heads = stage_.Heads();
    if (CanDivideRows(stage_.rows)) sizes.workload.row_shares = stage_.shard.ranks;
    sizes.workload.q_rank = config_.q_rank;
    sizes.workload.nope_dim = config_.nope_dim;
    sizes.workload.index_heads = config_.index_heads;
    sizes.workload.index_top_k = config_.index_top_k;
  }

  double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const override {
    const MlaModules mla = Modules();
    const double selected = std::min(work.Keys(), 1.0 * work.rows * config_.index_top_k);
    double bytes = StoredBytes(checkpoint, {mla.q_a, mla.q_a_norm, mla.q_b, mla.kv_a, mla.kv_a_norm, mla.kv_b, mla.o}) +
                   work.sequences * selected * static_cast<double>(LatentKeyBytes(stage_.cache_format));
    if (!mla.indexer || !work.runs_indexers) return bytes;
    bytes += StoredBytes(checkpoint, {mla.indexer->wk, mla.indexer->k_norm, mla.indexer->k_norm_bias});
    if (work.Keys() <= config_.index_top_k) return bytes;
    return bytes + StoredBytes(checkpoint, {mla.indexer->wq_b, mla.indexer->weights_proj}) +
           work.sequences * work.Keys() * sizeof(IndexPage) / kPageTokens;
  }

  int EstimateKernels(int rows) const override {
    constexpr int kSelectionKernels = 3;  // For each chunk of rows that the indexer scores.
    const auto chunks = static_cast<int>(CeilDiv(sizeof(float) * rows * stage_.context, stage_.score_bytes));
    return 6 + (HasIndexer() ? kSelectionKernels * chunks : 0);
  }

  void PlaceWeights(WeightPlacer& place) override {
    const MlaModules mla = Modules();
    const int heads = stage_.Heads();
    // kv_b_proj has, for each head, the rows that make keys and then those that make values.
    weights_ = {.heads = heads,
                .q_a = place.Linear(mla.q_a),
                .q_a_norm = place.Vector(mla.q_a_norm),
                .q_b = place.Linear(mla.q_b),
                .kv_a = place.Linear(mla.kv_a),
                .kv_a_norm = place.Vector(mla.kv_a_norm),
                .key_up = place.HeadParts(mla.kv_b, heads, 0, config_.nope_dim, /*transposed=*/true)};
    value_up_ = place.HeadParts(mla.kv_b, heads, config_.nope_dim, config_.value_dim, /*transposed=*/false);
    o_ = place.Linear(mla.o, DummyResidualGain());
    if (!mla.indexer) return;
    indexer_ = {.wq_b = place.Linear(mla.indexer->wq_b),
                .wk = place.Linear(mla.indexer->wk),
                .k_norm = place.Vector(mla.indexer->k_norm),
                .k_norm_bias = place.Vector(mla.indexer->k_norm_bias),
                .weights_proj = place.Linear(mla.indexer->weights_proj)};
  }

  void PlaceCache(size_t pages, Arena& arena) override {
    cache_ = {arena.Take<std::byte>(pages * kPageTokens * LatentKeyBytes(stage_.cache_format)), stage_.cache_format};
    if (HasIndexer()) index_cache_ = arena.Take<IndexPage>(pages);
  }

  std::vector<CacheArray> CacheArrays() const override {
    std::vector<CacheArray> arrays = {{cache_.keys, kPageTokens * LatentKeyBytes(cache_.format)}};
    if (HasIndexer()) arrays.push_back({reinterpret_cast<std::byte*>(index_cache_), sizeof(IndexPage)});
    return arrays;
  }

  void Run(LayerContext& context, const float* next_norm) const override {
    const Pass& pass = context.pass;
    const Activations& activations = context.activations;
    const bool selects = HasIndexer() && context.runs_indexers;

    PrepareMlaOp prepare = Prepare(context, activations.hidden.normed);
    prepare.queries = activations.queries;
    if (selects && MustRankKeys(pass)) prepare.index_queries = activations.index_queries;
    context.ops.Add(prepare);

    const int share = DividesRows(context) ? RowShare(pass.rows.count, stage_.shard.ranks) : 0;
    const int first = stage_.shard.rank * share;
    const int count = share > 0 ? std::min(share, pass.rows.count - first) : pass.rows.count;
    if (selects) {
      SelectKeys(context, first, first + count);
      context.selection_share = share;
    }
    const MlaOp attend{.rows = Slice(pass.rows, first, count),
                       .heads = stage_.Heads(),
                       .queries = activations.queries,
                       .selection = context.selection + ptrdiff_t{first} * config_.index_top_k,
                       .top_k = config_.index_top_k,
                       .cache = cache_,
                       .page_table = pass.page_table,
                       .scale = SoftmaxScale(config_.nope_dim + config_.rope_dim, config_.rope_scaling),
                       .value_up = value_up_,
                       .out = activations.attended};
    share > 0 ? AttendWithAllHeads(context, attend, share) : context.ops.Add(attend);
    ProjectOutput(context, o_, next_norm);
  }

  void WriteCache(LayerContext& context, const Normed& x) const override { context.ops.Add(Prepare(context, x)); }

  void RandomizeCache(BenchmarkSupport& support, size_t pages, uint64_t key) const override {
    support.Randomize(cache_, pages, DeriveKey(key, 0));
    if (HasIndexer()) support.Randomize(index_cache_, pages, DeriveKey(key, 1));
  }

 private:
  bool HasIndexer() const { return config_.Kind(layer_).indexer; }
  // Otherwise every row attends to all of its keys.
  bool MustRankKeys(const Pass& pass) const { return pass.position_bound > config_.index_top_k; }

  bool CanDivideRows(int rows) const { return rows > kMaxExactRows && config_.heads >= stage_.shard.ranks; }

  // In a short context neighbouring rows select the same keys, and so a rank's few heads lose little.
  bool DividesRows(const LayerContext& context) const {
    return context.ops.HasFastLinks() && CanDivideRows(context.pass.rows.count) &&
           context.pass.position_bound > 3 * config_.index_top_k;
  }

  // An all-to-all trades this rank's heads of every row for every head of its `share` of rows, and another trades back.
  void AttendWithAllHeads(LayerContext& context, MlaOp op, int share) const {
    const int ranks = stage_.shard.ranks;
    const int query_width = op.heads * kKeyDim;
    const int sum_width = op.heads * kLatentDim;
    Bf16* const queries = context.activations.queries;
    Bf16* const spare = context.activations.partial;
    const ValueUpOp value_up{context.pass.rows, spare, std::exchange(op.value_up, {}), std::exchange(op.out, spare)};
    op.heads *= ranks;

    context.ops.Exchange(AllToAllOp{queries, spare, int64_t{share} * query_width});
    context.ops.Add(TransposeOp{spare, queries, ranks, share, query_width});
    context.ops.Add(op);
    context.ops.Add(TransposeOp{spare, queries, share, ranks, sum_width});
    context.ops.Exchange(AllToAllOp{queries, spare, int64_t{share} * sum_width});
    context.ops.Add(value_up);
  }

  MlaModules Modules() const {
    MlaModules mla = DescribeMla(config_, layer_);
    mla.q_b.row_slice = stage_.shard.SliceByHeads(mla.q_b.rows, config_.heads);
    mla.kv_b.row_slice = stage_.shard.SliceByHeads(mla.kv_b.rows, config_.heads);
    mla.o.col_slice = stage_.shard.SliceByHeads(mla.o.cols, config_.heads);
    return mla;
  }

  // It makes no queries.
  PrepareMlaOp Prepare(const LayerContext& context, const Normed& x) const {
    return {.rows = context.pass.rows,
            .x = x,
            .attention = weights_,
            .indexer = indexer_,
            .rope = {context.rope_frequencies, config_.rope_interleaved},
            .index_rope = {context.rope_frequencies, config_.index_rope_interleaved},
            .page_table = context.pass.page_table,
            .latent_cache = context.writes_cache ? cache_ : LatentCache{},
            .index_cache = context.writes_cache ? index_cache_ : nullptr};
  }

  // For as many rows at a time as there is room for scores.
  void SelectKeys(LayerContext& context, int begin, int end) const {
    const Pass& pass = context.pass;
    const Activations& activations = context.activations;
    WINNOW_CHECK(pass.position_bound > 0);
    const int top_k = config_.index_top_k;
    const int stride = RoundUp(std::min(pass.position_bound, stage_.context), kPageTokens);
    const size_t fitting = activations.score_count / stride / kRowStep * kRowStep;
    const auto chunk = static_cast<int>(std::min<size_t>(fitting, pass.rows.count));

    for (int first = begin; first < end; first += chunk) {
      const Rows rows = Slice(pass.rows, first, std::min(chunk, end - first));
      if (MustRankKeys(pass)) {
        context.ops.Add(ScoreKeysOp{.rows = rows,
                                    .queries = Slice(activations.index_queries, first),
                                    .cache = index_cache_,
                                    .page_table = pass.page_table,
                                    .top_k = top_k,
                                    .scores = activations.scores,
                                    .stride = stride,
                                    .pass_rows = pass.rows.count});
      }
      context.ops.Add(SelectKeysOp{.rows = rows,
                                   .scores = activations.scores,
                                   .stride = stride,
                                   .top_k = top_k,
                                   .selection = activations.selection + static_cast<size_t>(first) * top_k});
    }
    context.selection = activations.selection;
  }

  MlaWeights weights_;
  Matrix value_up_;
  Matrix o_;
  IndexerWeights indexer_;
  LatentCache cache_;
  IndexPage* index_cache_ = nullptr;
};

}  // namespace

std::unique_ptr<Attention> MakeMla(const Stage& stage, int layer) { return std::make_unique<Mla>(stage, layer); }

}  // namespace winnow
