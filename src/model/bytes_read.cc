#include "model/bytes_read.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace winnow {
namespace {

// Counts in doubles, since a mean number of experts is no whole number.
class FloorCounter {
 public:
  FloorCounter(const Checkpoint& checkpoint, const StepShape& step, const Stage& stage)
      : checkpoint_(checkpoint),
        config_(checkpoint.config()),
        step_(step),
        shard_(stage.shard),
        token_bytes_(stage.TokenBytes()) {}

  double Bytes(std::initializer_list<Module> modules) const {
    size_t bytes = 0;
    for (const Module& module : modules) bytes += checkpoint_.StoredBytes(module);
    return static_cast<double>(bytes);
  }

  double Embedding(int rows) const { return 1.0 * step_.sequences * rows * config_.hidden * sizeof(Bf16); }

  // `rows` are those of one sequence.
  double Layer(const LayerModules& layer, int rows, double experts) const {
    const double keys = step_.context + rows;
    const double attended = layer.grouped ? keys : std::min(keys, 1.0 * rows * config_.index_top_k);
    double bytes = Bytes({layer.input_norm, layer.o, layer.post_attention_norm}) +
                   step_.sequences * attended * static_cast<double>(token_bytes_);
    if (const auto& grouped = layer.grouped) bytes += Biased(grouped->q) + Biased(grouped->k) + Biased(grouped->v);
    if (const auto& latent = layer.latent) {
      bytes += Bytes({latent->q_a, latent->q_a_norm, latent->q_b, latent->kv_a, latent->kv_a_norm, latent->kv_b});
    }
    if (const auto& indexer = layer.indexer) {
      bytes += Bytes({indexer->wk, indexer->k_norm, indexer->k_norm_bias});
      if (keys > config_.index_top_k) {
        bytes +=
            Bytes({indexer->wq_b, indexer->weights_proj}) + step_.sequences * keys * sizeof(IndexPage) / kPageTokens;
      }
    }
    if (layer.shared) bytes += Mlp(*layer.shared);
    if (const auto& routed = layer.routed) {
      bytes += Bytes({routed->router, routed->bias}) + experts * Mlp(routed->experts[0]);
    }
    return bytes;
  }

  // Without the head. Each step has one row of each sequence, and those are taken to route independently.
  double Drafts() const {
    const double unchosen = 1 - 1.0 * config_.experts_per_token / std::max(config_.experts, 1);
    const double experts = config_.experts * (1 - std::pow(unchosen, step_.sequences));
    const DraftModules draft = shard_.Draft(config_);
    LayerModules layer = shard_.Layer(config_, config_.LayerCount());
    double bytes = 0;
    for (int i = 0; i < step_.drafts; ++i) {
      bytes += Embedding(1) + Bytes({draft.embedding_norm, draft.state_norm, draft.join, draft.final_norm}) +
               Layer(layer, 1, experts);
      if (config_.drafts_share_selection) layer.indexer.reset();
    }
    return bytes;
  }

 private:
  double Biased(const BiasedModule& module) const {
    return Bytes({module.matrix}) + (module.bias ? Bytes({*module.bias}) : 0);
  }
  double Mlp(const MlpModules& mlp) const { return Bytes({mlp.gate, mlp.up, mlp.down}); }

  const Checkpoint& checkpoint_;
  const Architecture& config_;
  const StepShape& step_;
  Shard shard_;
  size_t token_bytes_;
};

}  // namespace

size_t FloorBytes(const Checkpoint& checkpoint, const ModelOptions& options, const StepShape& step) {
  const Stage stage(checkpoint, options);
  const FloorCounter count(checkpoint, step, stage);
  const OuterModules outer = stage.shard.Outer(stage.config);

  double bytes = stage.first ? count.Embedding(step.rows) : 0;
  for (int layer = stage.layers.begin; layer < stage.layers.end; ++layer) {
    bytes += count.Layer(stage.shard.Layer(stage.config, layer), step.rows, step.distinct_experts);
  }
  if (stage.last) bytes += count.Bytes({outer.final_norm, outer.head});
  if (stage.drafts) bytes += count.Drafts() + step.drafts * count.Bytes({outer.head});
  return static_cast<size_t>(std::llround(bytes));
}

}  // namespace winnow
