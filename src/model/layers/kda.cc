// Kimi Delta Attention (KDA), a recurrent layer. It has a state for each slot instead of a paged cache. Ranks divide
// the heads, and their states with them. Each holds the first halves of the two low-rank projections whole.

#include <array>
#include <vector>

#include "base/error.h"
#include "base/random.h"
#include "model/layers/sublayer.h"

namespace winnow {
namespace {

class Kda final : public Attention {
 public:
  using Attention::Attention;

  void CheckSizes(const SizeCheck& check) const override {
    check.Equals("linear_attn_config.head_dim", config_.kda.head_dim, kKdaDim);
    check.Equals("linear_attn_config.short_conv_kernel_size", config_.kda.conv_taps, kConvTaps);
    check.HeadsDivide("linear_attn_config.num_heads", config_.kda.heads);
  }

  void Require(ScratchSizes& sizes) const override {
    sizes.RequireAttention(0, Channels());
    sizes.RequireProjected(RecentWidth() + Channels() + 2 * kKdaDim);
    sizes.workload.kda_heads = heads_.count;
  }

  double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const override {
    const KdaModules kda = Modules();
    double bytes = StoredBytes(checkpoint, {kda.decay_down, kda.decay_up, kda.decay_bias, kda.log_rate, kda.beta,
                                            kda.gate_down, kda.gate_up, kda.o_norm, kda.o});
    for (size_t i = 0; i < kda.qkv.size(); ++i) bytes += StoredBytes(checkpoint, {kda.qkv[i], kda.convolutions[i]});
    return bytes + 1.0 * work.sequences * Channels() * kKdaDim * sizeof(float);
  }

  int EstimateKernels(int /*rows*/) const override { return 5; }

  void PlaceWeights(WeightPlacer& place) override {
    const KdaModules kda = Modules();
    for (size_t i = 0; i < kda.qkv.size(); ++i) {
      qkv_[i] = place.Linear(kda.qkv[i]);
      op_.convolutions[i] = place.Vector(kda.convolutions[i]);
    }
    decay_down_ = place.Linear(kda.decay_down);
    decay_up_ = place.Linear(kda.decay_up);
    gate_down_ = place.Linear(kda.gate_down);
    gate_up_ = place.Linear(kda.gate_up);
    beta_ = place.Linear(kda.beta);
    op_.decay_bias = place.Vector(kda.decay_bias);
    op_.log_rate = place.Vector(kda.log_rate);
    op_.norm = place.Vector(kda.o_norm);
    o_ = place.Linear(kda.o, DummyResidualGain());
  }

  void PlaceStates(Arena& arena) override {
    op_.recent = PlaceRings(RecentWidth(), arena);
    op_.states = arena.Take<float>(StateValues());
    op_.committed = arena.Take<int32_t>(static_cast<size_t>(stage_.slots) * op_.CommittedStride());
  }

  std::vector<CacheArray> StateArrays() const override {
    const auto array = [](auto* values, size_t count) {
      return CacheArray{reinterpret_cast<std::byte*>(values), count * sizeof(*values)};
    };
    return {array(op_.recent.rings, RingValues(op_.recent) / stage_.slots),
            array(op_.states, StateValues() / stage_.slots), array(op_.committed, op_.CommittedStride())};
  }

  void PlaceCache(size_t /*pages*/, Arena& /*arena*/) override {}
  std::vector<CacheArray> CacheArrays() const override { return {}; }
  int CacheShards() const override { return 1; }

  void Run(LayerContext& context, const float* next_norm) const override {
    const Normed& x = context.activations.hidden.normed;
    const ptrdiff_t rows = stage_.rows;
    Bf16* const gates = context.activations.projected;
    const Normed decay_latent{.values = gates + rows * Channels(), .width = kKdaDim};
    const Normed gate_latent{.values = decay_latent.values + rows * kKdaDim, .width = kKdaDim};
    KdaOp op = op_;
    op.rows = context.pass.rows;
    op.recent.pass = gate_latent.values + rows * kKdaDim;
    op.gates = gates;
    op.snapshots = context.pass.snapshots;
    op.out = context.activations.attended;

    using Gemm = LinearOp::Gemm;
    const auto part = [&](ptrdiff_t index, const Normed& input, const Matrix& weights) {
      return Gemm{input, weights, op.recent.pass + index * Channels(), op.recent.width};
    };
    // Each launch has a large GEMM to hide its small ones behind.
    context.ops.Add(
        LinearOp{op.rows,
                 {Gemm{x, decay_down_, decay_latent.values, kKdaDim}, Gemm{x, gate_down_, gate_latent.values, kKdaDim},
                  part(KdaOp::kBeta, x, beta_), part(KdaOp::kQuery, x, qkv_[0])}});
    context.ops.Add(
        LinearOp{op.rows,
                 {part(KdaOp::kKey, x, qkv_[1]), part(KdaOp::kValue, x, qkv_[2]),
                  part(KdaOp::kDecay, decay_latent, decay_up_), Gemm{gate_latent, gate_up_, gates, Channels()}}});
    context.ops.Add(op);
    context.ops.Add(KeepRowsOp{op.rows, op.recent});
    ProjectOutput(context, o_, next_norm);
  }

  void WriteCache(LayerContext& /*context*/, const Normed& /*x*/) const override {
    throw Error("an MTP layer cannot be recurrent");
  }

  // Two BF16 values make a float of about the second one's size.
  void RandomizeCache(BenchmarkSupport& support, size_t /*pages*/, uint64_t key) const override {
    support.Randomize(op_.recent.rings, RingValues(op_.recent), 1, DeriveKey(key, 0));
    support.Randomize(reinterpret_cast<Bf16*>(op_.states), 2 * StateValues(), 0.01F, DeriveKey(key, 1));
  }

 private:
  int Channels() const { return heads_.count * kKdaDim; }
  int RecentWidth() const { return KdaOp::kBeta * Channels() + RoundUp(config_.kda.heads, kColumnStep); }
  size_t StateValues() const { return static_cast<size_t>(stage_.slots) * Channels() * kKdaDim; }

  KdaModules Modules() const {
    KdaModules kda = DescribeKda(config_, layer_);
    const auto slice = [&](Module& module) {
      module.row_slice = stage_.shard.SliceByHeads(module.rows, config_.kda.heads);
    };
    for (Module& module : kda.qkv) slice(module);
    for (Module& module : kda.convolutions) slice(module);
    for (Module* module : {&kda.decay_up, &kda.decay_bias, &kda.log_rate, &kda.gate_up}) slice(*module);
    kda.o.col_slice = kda.gate_up.row_slice;
    return kda;
  }

  Range heads_ = stage_.shard.Heads(config_.kda.heads);
  std::array<Matrix, 3> qkv_;
  Matrix decay_down_, decay_up_, gate_down_, gate_up_, beta_, o_;
  // Without what changes from run to run.
  KdaOp op_{.heads = heads_.count,
            .first_head = heads_.first,
            .least_log_decay = config_.kda.least_log_decay,
            .epsilon = config_.norm_epsilon};
};

}  // namespace

std::unique_ptr<Attention> MakeKda(const Stage& stage, int layer) { return std::make_unique<Kda>(stage, layer); }

}  // namespace winnow
