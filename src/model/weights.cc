#include "model/weights.h"

#include <cmath>

#include "model/weight_placer.h"

namespace winnow {
namespace {

// Dummy layers together add less to the residual stream than the embedding put there. So rows stay as different as
// their tokens, and route as independent rows would, where full-strength attention would draw them together.
float ResidualGain(const Architecture& config) { return 1 / std::sqrt(2 * static_cast<float>(config.LayerCount())); }

BiasedMatrix PlaceBiased(WeightPlacer& place, const BiasedModule& module) {
  return {.matrix = place.Linear(module.matrix), .bias = module.bias ? place.Vector(*module.bias) : nullptr};
}

LayerWeights PlaceLayer(WeightPlacer& place, const Stage& stage, const LayerModules& modules) {
  const Architecture& config = stage.config;
  const int heads = stage.Heads();
  const float gain = ResidualGain(config);
  LayerWeights layer{.input_norm = place.Vector(modules.input_norm)};
  if (const auto& grouped = modules.grouped) {
    layer.grouped = {PlaceBiased(place, grouped->q), PlaceBiased(place, grouped->k), PlaceBiased(place, grouped->v)};
  }
  if (const auto& latent = modules.latent) {
    // kv_b_proj has, for each head, the rows that make keys and then those that make values.
    layer.attention = {.heads = heads,
                       .q_a = place.Linear(latent->q_a),
                       .q_a_norm = place.Vector(latent->q_a_norm),
                       .q_b = place.Linear(latent->q_b),
                       .kv_a = place.Linear(latent->kv_a),
                       .kv_a_norm = place.Vector(latent->kv_a_norm),
                       .key_up = place.HeadParts(latent->kv_b, heads, 0, config.nope_dim, /*transposed=*/true)};
    layer.value_up = place.HeadParts(latent->kv_b, heads, config.nope_dim, config.value_dim, /*transposed=*/false);
  }
  layer.o = place.Linear(modules.o, gain);
  layer.post_attention_norm = place.Vector(modules.post_attention_norm);
  if (const auto& indexer = modules.indexer) {
    layer.indexer = {.wq_b = place.Linear(indexer->wq_b),
                     .wk = place.Linear(indexer->wk),
                     .k_norm = place.Vector(indexer->k_norm),
                     .k_norm_bias = place.Vector(indexer->k_norm_bias),
                     .weights_proj = place.Linear(indexer->weights_proj)};
  }
  if (modules.shared) layer.shared = place.Mlps({&*modules.shared, 1}, gain);
  if (const auto& routed = modules.routed) {
    layer.router = {.gate = place.Linear(routed->router),
                    .bias = place.Vector(routed->bias),
                    .experts_per_token = config.experts_per_token,
                    .normalize = config.normalize_routing,
                    .scale = config.routing_scale,
                    .groups = config.expert_groups,
                    .groups_per_token = config.groups_per_token};
    layer.experts = place.Mlps(routed->experts, gain);
  }
  return layer;
}

}  // namespace

WeightLayout LayOutWeights(const Checkpoint& checkpoint, const Stage& stage, const DeviceSpec& device, Arena& arena) {
  WeightLayout layout;
  Weights& weights = layout.weights;
  WeightPlacer place(checkpoint, device, arena, layout.writers);
  const OuterModules outer = stage.shard.Outer(stage.config);

  weights.rope_frequencies =
      place.Constants(RopeFrequencies(stage.config.rope_dim, stage.config.rope_theta, stage.config.rope_scaling));
  if (stage.first || stage.drafts) weights.embedding = place.Embedding(outer.embedding);
  for (int layer = stage.layers.begin; layer < stage.HeldEnd(); ++layer) {
    weights.layers.push_back(PlaceLayer(place, stage, stage.shard.Layer(stage.config, layer)));
  }
  if (stage.last) {
    weights.final_norm = place.Vector(outer.final_norm);
    weights.head = place.Linear(outer.head);
  }
  if (stage.drafts) {
    const DraftModules draft = stage.shard.Draft(stage.config);
    weights.draft = {.embedding_norm = place.Vector(draft.embedding_norm),
                     .state_norm = place.Vector(draft.state_norm),
                     .join = place.Linear(draft.join),
                     .final_norm = place.Vector(draft.final_norm)};
  }
  layout.matrices = place.matrices();
  return layout;
}

}  // namespace winnow
