// Grouped-query attention (GQA) over all earlier tokens. Ranks divide the query heads and the KV heads, and with those
// the cache.

#include "model/layers/sublayer.h"

namespace winnow {
namespace {

static_assert(sizeof(KvScales) % Arena::kAlignment == 0);  // So that the cache's size is proportional to its pages.

class Gqa final : public Attention {
 public:
  using Attention::Attention;

  void CheckSizes(const SizeCheck& check) const override {
    const int ranks = stage_.shard.ranks;
    if (stage_.shard.context_ranks > 1) {
      throw Error("-dcp and -dp need a model with latent attention. In this one, -tp alone divides the KV cache");
    }
    check.IsEither("head_dim", config_.gqa.head_dim, kBlockSide, kMaxGqaHeadDim);
    // Fewer KV heads than ranks are repeated.
    if (ranks % config_.gqa.kv_heads != 0) check.HeadsDivide("num_key_value_heads", config_.gqa.kv_heads);
  }

  void Require(ScratchSizes& sizes) const override {
    sizes.RequireAttention(stage_.Heads() * cache_.head_dim, stage_.Heads() * config_.value_dim);
    sizes.workload.gqa = {stage_.Heads(), cache_.heads, cache_.head_dim};
  }

  double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const override {
    const GqaModules gqa = Modules();
    double bytes = StoredBytes(checkpoint, {gqa.o}) +
                   work.sequences * work.Keys() * static_cast<double>(cache_.PageBytes()) / kPageTokens;
    for (const BiasedModule& module : {gqa.q, gqa.k, gqa.v}) {
      bytes += StoredBytes(checkpoint, {module.matrix}) + (module.bias ? StoredBytes(checkpoint, {*module.bias}) : 0);
    }
    return bytes;
  }

  int EstimateKernels(int /*rows*/) const override { return 5; }

  void PlaceWeights(WeightPlacer& place) override {
    const auto biased = [&](const BiasedModule& module) {
      return BiasedMatrix{place.Linear(module.matrix), module.bias ? place.Vector(*module.bias) : nullptr};
    };
    const GqaModules gqa = Modules();
    weights_ = {biased(gqa.q), biased(gqa.k), biased(gqa.v)};
    o_ = place.Linear(gqa.o, DummyResidualGain());
  }

  void PlaceCache(size_t pages, Arena& arena) override {
    cache_.pages = arena.Take<std::byte>(pages * cache_.PageBytes());
  }

  std::vector<CacheArray> CacheArrays() const override { return {{cache_.pages, cache_.PageBytes()}}; }
  int CacheShards() const override { return stage_.shard.ranks; }

  void Run(LayerContext& context, const float* next_norm) const override {
    const Pass& pass = context.pass;
    const Activations& activations = context.activations;
    PrepareGqaOp prepare = Prepare(context, activations.hidden.normed);
    prepare.queries = activations.queries;
    context.ops.Add(prepare);
    context.ops.Add(GqaOp{.rows = pass.rows,
                          .queries = activations.queries,
                          .heads = stage_.Heads(),
                          .cache = cache_,
                          .page_table = pass.page_table,
                          .scale = GqaSoftmaxScale(cache_.head_dim, config_.rope_scaling),
                          .out = activations.attended});
    ProjectOutput(context, o_, next_norm);
  }

  void WriteCache(LayerContext& context, const Normed& x) const override { context.ops.Add(Prepare(context, x)); }

  // In FP8 this gives arbitrary codes, all of which attention reads as finite.
  void RandomizeCache(BenchmarkSupport& support, size_t pages, uint64_t key) const override {
    support.Randomize(reinterpret_cast<Bf16*>(cache_.pages), pages * cache_.PageBytes() / sizeof(Bf16), 1, key);
  }

 private:
  GqaModules Modules() const {
    const auto slice = [&](BiasedModule& module, int heads) {
      module.matrix.row_slice = stage_.shard.SliceByHeads(module.matrix.rows, heads);
      if (module.bias) module.bias->row_slice = module.matrix.row_slice;
    };
    GqaModules gqa = DescribeGqa(config_, layer_);
    slice(gqa.q, config_.heads);
    slice(gqa.k, config_.gqa.kv_heads);
    slice(gqa.v, config_.gqa.kv_heads);
    gqa.o.col_slice = stage_.shard.SliceByHeads(gqa.o.cols, config_.heads);
    return gqa;
  }

  // It makes no queries.
  PrepareGqaOp Prepare(const LayerContext& context, const Normed& x) const {
    return {.rows = context.pass.rows,
            .x = x,
            .weights = weights_,
            .frequencies = context.rope_frequencies,
            .page_table = context.pass.page_table,
            .cache = cache_,
            .writes_cache = context.writes_cache};
  }

  GqaWeights weights_;
  Matrix o_;
  KvCache cache_{.format = stage_.cache_format,
                 .heads = stage_.shard.Heads(config_.gqa.kv_heads).count,
                 .head_dim = config_.gqa.head_dim};
};

}  // namespace

std::unique_ptr<Attention> MakeGqa(const Stage& stage, int layer) { return std::make_unique<Gqa>(stage, layer); }

}  // namespace winnow
