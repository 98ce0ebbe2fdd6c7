// Multi-head latent attention (MLA) with DeepSeek's sparse attention: an indexer selects the keys of each row. Ranks
// divide the heads. Each holds the whole indexer, and the whole cache unless -dcp divides that.

#include <algorithm>
#include <vector>

#include "base/random.h"
#include "model/layers/sparse_attention.h"
#include "model/layers/sublayer.h"

namespace winnow {
namespace {

// So that the cache's size is proportional to its pages.
static_assert(kPageTokens * kKeyDim % Arena::kAlignment == 0 && kPageTokens * sizeof(Fp8Key) % Arena::kAlignment == 0 &&
              sizeof(IndexPage) % Arena::kAlignment == 0);

constexpr int kPoolInputs = 2 * kIndexDim;  // A key and a gate.

class Mla final : public Attention {
 public:
  using Attention::Attention;

  void CheckSizes(const SizeCheck& check) const override {
    check.Equals("kv_lora_rank", config_.latent_dim, kLatentDim);
    if (config_.rope_dim > 0) check.Equals("qk_rope_head_dim", config_.rope_dim, kRopeDim);
    if (PoolsKeys()) check.Equals("index_kpool", config_.index_pool, kIndexPool);
    check.Equals("index_head_dim", config_.index_dim, kIndexDim);
    check.AtMost("index_n_heads", config_.index_heads, kMaxIndexHeads);
    check.IsAligned("q_lora_rank", config_.q_rank);
    check.IsAligned("qk_nope_head_dim", config_.nope_dim);
    check.IsAligned("v_head_dim", config_.value_dim);
  }

  void Require(ScratchSizes& sizes) const override {
    sizes.RequireAttention(stage_.Heads() * kKeyDim, stage_.Heads() * config_.value_dim);
    sizes.workload.heads = stage_.Heads();
    if (SparseAttention::CanDivideRows(stage_, stage_.rows)) sizes.workload.row_shares = stage_.shard.ranks;
    sizes.workload.context_ranks = stage_.shard.context_ranks;
    sizes.workload.q_rank = config_.q_rank;
    sizes.workload.nope_dim = config_.nope_dim;
    sizes.workload.index_heads = config_.index_heads;
    sizes.workload.index_top_k = SelectionWidth(config_.index_top_k, config_.index_pool);
    if (PoolsKeys()) sizes.RequireProjected(kPoolInputs);
  }

  double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const override {
    const MlaModules mla = Modules();
    const double caches = 1.0 * work.sequences / stage_.shard.context_ranks;
    const double selected = std::min(work.Keys(), 1.0 * work.rows * config_.index_top_k);
    double bytes = StoredBytes(checkpoint, {mla.q_a, mla.q_a_norm, mla.q_b, mla.kv_a, mla.kv_a_norm, mla.kv_b, mla.o}) +
                   caches * selected * static_cast<double>(LatentKeyBytes(stage_.cache_format));
    if (!mla.indexer || !work.runs_indexers) return bytes;
    bytes += StoredBytes(checkpoint, {mla.indexer->wk, mla.indexer->k_norm, mla.indexer->k_norm_bias});
    if (const auto& pool = mla.indexer->pool) bytes += StoredBytes(checkpoint, {pool->gate, pool->position_bias});
    if (work.Keys() <= config_.index_top_k) return bytes;
    return bytes + StoredBytes(checkpoint, {mla.indexer->wq_b, mla.indexer->weights_proj}) +
           caches * work.Keys() * sizeof(IndexPage) / kPageTokens / config_.index_pool;
  }

  int EstimateKernels(int rows) const override {
    constexpr int kSelectionKernels = 3;  // For each chunk of rows that the indexer scores.
    const auto chunks = static_cast<int>(CeilDiv(sizeof(float) * rows * stage_.context, stage_.score_bytes));
    if (stage_.shard.context_ranks == 1) return (PoolsKeys() ? 9 : 6) + (HasIndexer() ? kSelectionKernels * chunks : 0);
    return 4 + CeilDiv(rows, kMaxExactRows) * (4 + (HasIndexer() ? kSelectionKernels + 2 : 0));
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
    if (!mla.indexer->pool) return;
    pool_gate_ = place.Linear(mla.indexer->pool->gate);
    pool_position_bias_ = place.Vector(mla.indexer->pool->position_bias);
  }

  // No snapshot needs them, since a pool ends where a page does.
  void PlaceStates(Arena& arena) override {
    if (PoolsKeys()) pool_inputs_ = PlaceRings(kPoolInputs, arena);
  }

  void PlaceCache(size_t pages, Arena& arena) override {
    const auto take = [&](size_t page_bytes) {
      return CacheArray{arena.Take<std::byte>(pages * page_bytes), page_bytes};
    };
    cache_.latent = take(kPageTokens * LatentKeyBytes(stage_.cache_format));
    if (HasIndexer()) cache_.index = take(sizeof(IndexPage));
  }

  std::vector<CacheArray> CacheArrays() const override {
    return HasIndexer() ? std::vector{cache_.latent, cache_.index} : std::vector{cache_.latent};
  }

  int CacheShards() const override { return stage_.shard.context_ranks; }

  void Run(LayerContext& context, const float* next_norm) const override {
    SparseAttention attention(stage_, layer_, cache_, context);
    CachePooledKeys(context, context.activations.hidden.normed);
    PrepareMlaOp prepare = Prepare(context, context.activations.hidden.normed);
    prepare.queries = context.activations.queries;
    if (attention.RanksKeys()) prepare.index_queries = context.activations.index_queries;
    context.ops.Add(prepare);
    attention.Run(value_up_);
    ProjectOutput(context, o_, next_norm);
  }

  void WriteCache(LayerContext& context, const Normed& x) const override {
    CachePooledKeys(context, x);
    context.ops.Add(Prepare(context, x));
  }

  void RandomizeCache(BenchmarkSupport& support, size_t pages, uint64_t key) const override {
    support.Randomize(Latents(), pages, DeriveKey(key, 0));
    if (HasIndexer()) support.Randomize(IndexPages(), pages, DeriveKey(key, 1));
    if (PoolsKeys()) support.Randomize(pool_inputs_.rings, RingValues(pool_inputs_), 1, DeriveKey(key, 2));
  }

 private:
  bool HasIndexer() const { return config_.Kind(layer_).indexer; }
  bool PoolsKeys() const { return config_.index_pool > 1; }
  LatentCache Latents() const { return {cache_.latent.pages, stage_.cache_format}; }
  IndexPage* IndexPages() const { return reinterpret_cast<IndexPage*>(cache_.index.pages); }

  MlaModules Modules() const {
    MlaModules mla = DescribeMla(config_, layer_);
    mla.q_b.row_slice = stage_.shard.SliceByHeads(mla.q_b.rows, config_.heads);
    mla.kv_b.row_slice = stage_.shard.SliceByHeads(mla.kv_b.rows, config_.heads);
    mla.o.col_slice = stage_.shard.SliceByHeads(mla.o.cols, config_.heads);
    return mla;
  }

  void CachePooledKeys(LayerContext& context, const Normed& x) const {
    if (!PoolsKeys() || !context.writes_cache) return;
    const Rows& rows = context.pass.rows;
    RecentRows recent = pool_inputs_;
    recent.pass = context.activations.projected;
    const LinearOp::Gemm keys{x, indexer_.wk, recent.pass, recent.width};
    const LinearOp::Gemm gates{x, pool_gate_, recent.pass + kIndexDim, recent.width};
    context.ops.Add(LinearOp{rows, {keys, gates}});
    context.ops.Add(PoolIndexKeysOp{rows, recent, indexer_.k_norm, indexer_.k_norm_bias, pool_position_bias_,
                                    context.pass.page_table, IndexPages()});
    context.ops.Add(KeepRowsOp{rows, recent});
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
            .latent_cache = context.writes_cache ? Latents() : LatentCache{},
            .index_cache = context.writes_cache && !PoolsKeys() ? IndexPages() : nullptr,
            .shard = stage_.shard.Context()};
  }

  MlaWeights weights_;
  Matrix value_up_;
  Matrix o_;
  IndexerWeights indexer_;
  Matrix pool_gate_;
  const float* pool_position_bias_ = nullptr;
  RecentRows pool_inputs_;
  MlaCache cache_;
};

}  // namespace

std::unique_ptr<Attention> MakeMla(const Stage& stage, int layer) { return std::make_unique<Mla>(stage, layer); }

}  // namespace winnow
