#include "model/layers/decoder_layer.h"

#include <algorithm>
#include <utility>

namespace winnow {
namespace {

std::unique_ptr<Attention> MakeAttention(const Stage& stage, int layer) {
  switch (stage.config.Kind(layer).attention) {
    case AttentionKind::kMla:
      return MakeMla(stage, layer);
    case AttentionKind::kGqa:
      return MakeGqa(stage, layer);
  }
  return nullptr;
}

std::unique_ptr<Ffn> MakeFfn(const Stage& stage, int layer) {
  switch (stage.config.Kind(layer).ffn) {
    case FfnKind::kDense:
      return MakeDenseFfn(stage, layer);
    case FfnKind::kMoe:
      return MakeMoe(stage, layer);
  }
  return nullptr;
}

std::vector<DecoderLayer> OneLayerOfEachKind(const Stage& stage) {
  const Architecture& config = stage.config;
  std::vector<LayerKind> seen;
  std::vector<DecoderLayer> layers;
  for (int layer = 0; layer < config.LayerCount() + (config.declares_draft_layer || stage.drafts ? 1 : 0); ++layer) {
    if (std::ranges::count(seen, config.Kind(layer)) > 0) continue;
    seen.push_back(config.Kind(layer));
    layers.emplace_back(stage, layer);
  }
  return layers;
}

}  // namespace

DecoderLayer::DecoderLayer(const Stage& stage, int layer)
    : stage_(stage), layer_(layer), attention_(MakeAttention(stage, layer)), ffn_(MakeFfn(stage, layer)) {}

double DecoderLayer::BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const {
  const NormModules norms = DescribeNorms(stage_.config, layer_);
  return StoredBytes(checkpoint, {norms.input, norms.post_attention}) + attention_->BytesRead(checkpoint, work) +
         ffn_->BytesRead(checkpoint, work);
}

int DecoderLayer::EstimateKernels(int rows) const {
  const int all_reduces = stage_.shard.ranks > 1 ? 2 : 0;
  const int helpers = rows > 8 ? 5 : 0;  // Most GEMMs then need a small kernel before or after them.
  return attention_->EstimateKernels(rows) + ffn_->EstimateKernels(rows) + all_reduces + helpers;
}

void DecoderLayer::PlaceWeights(WeightPlacer& place) {
  const NormModules norms = DescribeNorms(stage_.config, layer_);
  input_norm_ = place.Vector(norms.input);
  attention_->PlaceWeights(place);
  post_attention_norm_ = place.Vector(norms.post_attention);
  ffn_->PlaceWeights(place);
}

void DecoderLayer::Run(LayerContext& context, const float* next_norm) const {
  attention_->Run(context, post_attention_norm_);
  ffn_->Run(context, next_norm);
  context.ops.Submit();
}

std::vector<DecoderLayer> HeldLayers(const Stage& stage) {
  std::vector<DecoderLayer> layers;
  for (int layer = stage.layers.begin; layer < stage.HeldEnd(); ++layer) layers.emplace_back(stage, layer);
  return layers;
}

void CheckLayerSizes(const Stage& stage, const SizeCheck& check) {
  for (const DecoderLayer& layer : OneLayerOfEachKind(stage)) {
    layer.attention().CheckSizes(check);
    layer.ffn().CheckSizes(check);
  }
}

ScratchSizes ScratchSizesOf(const Stage& stage) {
  ScratchSizes sizes{.workload = {.rows = stage.rows,
                                  .logit_rows = stage.logit_rows,
                                  .vocabulary = stage.config.vocabulary,
                                  .hidden = stage.config.hidden,
                                  .fp4_activations = stage.fp4_activations}};
  for (const DecoderLayer& layer : OneLayerOfEachKind(stage)) {
    layer.attention().Require(sizes);
    layer.ffn().Require(sizes);
  }
  return sizes;
}

}  // namespace winnow
