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
    case AttentionKind::kKda:
      return MakeKda(stage, layer);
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

std::vector<LayerGroup> KindsInModel(const Stage& stage) {
  const Architecture& config = stage.config;
  return GroupByKind(stage, {0, config.LayerCount() + (config.declares_draft_layer || stage.drafts ? 1 : 0)});
}

}  // namespace

DecoderLayer::DecoderLayer(const Stage& stage, int layer)
    : stage_(stage), layer_(layer), attention_(MakeAttention(stage, layer)), ffn_(MakeFfn(stage, layer)) {}

double DecoderLayer::BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const {
  const NormModules norms = DescribeNorms(stage_.config, layer_);
  double bytes = StoredBytes(checkpoint, {norms.input, norms.post_attention});
  if (stage_.config.HasStreams(layer_)) {
    for (const auto& [mix, bias, scale] : DescribeHyperConnections(stage_.config, layer_)) {
      bytes += StoredBytes(checkpoint, {mix, bias, scale});
    }
  }
  return bytes + attention_->BytesRead(checkpoint, work) + ffn_->BytesRead(checkpoint, work);
}

int DecoderLayer::EstimateKernels(int rows) const {
  const int all_reduces = stage_.shard.ranks > 1 ? 2 : 0;
  const int helpers = rows > 8 ? 5 : 0;  // Most GEMMs then need a small kernel before or after them.
  const int connections = stage_.config.HasStreams(layer_) ? 2 * HyperConnection::kKernels : 0;
  return attention_->EstimateKernels(rows) + ffn_->EstimateKernels(rows) + all_reduces + helpers + connections;
}

void DecoderLayer::PlaceWeights(WeightPlacer& place) {
  const NormModules norms = DescribeNorms(stage_.config, layer_);
  input_norm_ = place.Vector(norms.input);
  attention_->PlaceWeights(place);
  post_attention_norm_ = place.Vector(norms.post_attention);
  ffn_->PlaceWeights(place);
  if (!stage_.config.HasStreams(layer_)) return;
  connections_.clear();
  for (const HyperConnectionModules& modules : DescribeHyperConnections(stage_.config, layer_)) {
    connections_.emplace_back(stage_.config.streams, modules, place);
  }
}

void DecoderLayer::Run(LayerContext& context, const float* next_norm, const Bf16* next_mix) const {
  if (connections_.empty()) {
    attention_->Run(context, post_attention_norm_);
    ffn_->Run(context, next_norm);
  } else {
    connections_[0].Run(context, *attention_, input_norm_, connections_[1].mix());
    connections_[1].Run(context, *ffn_, post_attention_norm_, next_mix);
  }
  context.ops.Submit();
}

std::vector<DecoderLayer> HeldLayers(const Stage& stage) {
  std::vector<DecoderLayer> layers;
  layers.reserve(stage.HeldEnd() - stage.layers.begin);
  for (int layer = stage.layers.begin; layer < stage.HeldEnd(); ++layer) layers.emplace_back(stage, layer);
  return layers;
}

std::vector<LayerGroup> GroupByKind(const Stage& stage, LayerRange range) {
  std::vector<LayerGroup> groups;
  for (int layer = range.begin; layer < range.end; ++layer) {
    const auto group =
        std::ranges::find(groups, stage.config.Kind(layer), [](const LayerGroup& each) { return each.first.kind(); });
    if (group != groups.end()) {
      ++group->count;
    } else {
      groups.push_back({DecoderLayer(stage, layer), 1});
    }
  }
  return groups;
}

void CheckLayerSizes(const Stage& stage, const SizeCheck& check) {
  for (const auto& [layer, count] : KindsInModel(stage)) {
    layer.attention().CheckSizes(check);
    layer.ffn().CheckSizes(check);
  }
}

ScratchSizes ScratchSizesOf(const Stage& stage) {
  ScratchSizes sizes{.workload = {.rows = stage.rows,
                                  .logit_rows = stage.logit_rows,
                                  .vocabulary = stage.config.vocabulary,
                                  .hidden = stage.config.hidden,
                                  .fp8_activations = stage.fp8_activations,
                                  .fp4_activations = stage.fp4_activations}};
  for (const auto& [layer, count] : KindsInModel(stage)) {
    layer.attention().Require(sizes);
    layer.ffn().Require(sizes);
  }
  const int join_cols = stage.drafts ? stage.shard.WidestSlice(2 * stage.config.hidden) : 0;
  sizes.workload.project_cols = std::max(sizes.attended_width, join_cols);
  return sizes;
}

}  // namespace winnow
