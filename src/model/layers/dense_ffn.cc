// One gated MLP. Ranks divide its width.

#include "model/layers/sublayer.h"

namespace winnow {
namespace {

class DenseFfn final : public Ffn {
 public:
  using Ffn::Ffn;

  void CheckSizes(const SizeCheck& check) const override {
    check.IsAligned("intermediate_size", config_.dense_width);
    check.WidthDivides("intermediate_size", config_.dense_width);
  }

  void Require(ScratchSizes& sizes) const override {
    sizes.workload.dense_width = stage_.shard.WidestSlice(config_.dense_width);
  }

  double BytesRead(const Checkpoint& checkpoint, const LayerWork& /*work*/) const override {
    return StoredBytes(checkpoint, Modules());
  }

  int EstimateKernels(int /*rows*/) const override { return 2; }

  void PlaceWeights(WeightPlacer& place) override {
    const MlpModules mlp = Modules();
    weights_ = place.Mlps({&mlp, 1}, DummyResidualGain());
  }

  void Run(LayerContext& context, const float* next_norm) const override {
    const Hidden& hidden = context.activations.hidden;
    context.ops.AddRowParallel(MlpOp{
        .rows = context.pass.rows, .x = hidden.normed, .weights = weights_, .out = hidden, .next_norm = next_norm});
  }

 private:
  MlpModules Modules() const {
    MlpModules mlp = DescribeDenseFfn(config_, layer_);
    stage_.shard.SliceWidth(mlp);
    return mlp;
  }

  MlpWeights weights_;
};

}  // namespace

std::unique_ptr<Ffn> MakeDenseFfn(const Stage& stage, int layer) { return std::make_unique<DenseFfn>(stage, layer); }

}  // namespace winnow
