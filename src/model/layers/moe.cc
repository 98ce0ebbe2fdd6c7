// A mixture of experts (MoE), with or without shared experts. Ranks divide the width of every expert. Each holds the
// whole router, so all of them route alike.

#include <algorithm>

#include "model/layers/sublayer.h"

namespace winnow {
namespace {

class Moe final : public Ffn {
 public:
  using Ffn::Ffn;

  void CheckSizes(const SizeCheck& check) const override {
    check.AtMost("n_routed_experts", config_.experts, kMaxExperts);
    check.AtMost("num_experts_per_tok", config_.experts_per_token, kMaxExpertsPerToken);
    check.AtMost("n_group", config_.expert_groups, kMaxExpertGroups);
    check.IsAligned("moe_intermediate_size", config_.expert_width);
    check.WidthDivides("moe_intermediate_size", config_.expert_width);
    if (HasShared()) check.WidthDivides("shared experts' width", config_.expert_width * config_.shared_experts);
  }

  void Require(ScratchSizes& sizes) const override {
    sizes.workload.expert_width = stage_.shard.WidestSlice(config_.expert_width * std::max(config_.shared_experts, 1));
    sizes.workload.experts = config_.experts;
    sizes.workload.experts_per_token = config_.experts_per_token;
  }

  double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const override {
    const MoeModules moe = Modules();
    return StoredBytes(checkpoint, {moe.router, moe.bias}) + (moe.shared ? StoredBytes(checkpoint, *moe.shared) : 0) +
           work.distinct_experts * StoredBytes(checkpoint, moe.experts.front());
  }

  int EstimateKernels(int /*rows*/) const override { return stage_.offloads ? 10 : 4; }

  void PlaceWeights(WeightPlacer& place) override {
    const MoeModules moe = Modules();
    if (moe.shared) shared_ = place.Mlps({&*moe.shared, 1}, DummyResidualGain());
    router_ = {.gate = place.Linear(moe.router),
               .bias = place.Vector(moe.bias),
               .experts_per_token = config_.experts_per_token,
               .normalize = config_.normalize_routing,
               .scale = config_.routing_scale,
               .groups = config_.expert_groups,
               .groups_per_token = config_.groups_per_token};
    experts_ = place.RoutedExperts(moe.experts, DummyResidualGain());
  }

  void PlaceActivations(Arena& arena) override {
    chosen_ = arena.Take<int32_t>(static_cast<size_t>(stage_.rows) * config_.experts_per_token);
  }

  void Run(LayerContext& context, const float* next_norm) const override {
    const Rows& rows = context.pass.rows;
    const Hidden& hidden = context.activations.hidden;
    const MoeBuffers moe{.experts_per_token = config_.experts_per_token, .chosen = chosen_};
    context.ops.Add(RouteOp{.rows = rows, .x = hidden.normed, .router = router_, .moe = moe});
    context.ops.Add(ExpertsOp{.rows = rows, .x = hidden.normed, .routed = experts_, .shared = shared_, .moe = moe});
    context.ops.AddRowParallel(
        CombineOp{.rows = rows, .moe = moe, .has_shared = HasShared(), .out = hidden, .next_norm = next_norm});
  }

  const int32_t* ChosenExperts() const override { return chosen_; }

 private:
  bool HasShared() const { return config_.shared_experts > 0; }

  MoeModules Modules() const {
    MoeModules moe = DescribeMoe(config_, layer_);
    if (moe.shared) stage_.shard.SliceWidth(*moe.shared);
    for (MlpModules& expert : moe.experts) stage_.shard.SliceWidth(expert);
    return moe;
  }

  Router router_;
  MlpWeights shared_;
  MlpWeights experts_;
  int32_t* chosen_ = nullptr;
};

}  // namespace

std::unique_ptr<Ffn> MakeMoe(const Stage& stage, int layer) { return std::make_unique<Moe>(stage, layer); }

}  // namespace winnow
