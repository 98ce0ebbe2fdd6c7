#pragma once

#include <memory>
#include <vector>

#include "model/layers/hyper_connection.h"
#include "model/layers/sublayer.h"

namespace winnow {

// One layer, of the kinds that the config names.
class DecoderLayer {
 public:
  DecoderLayer(const Stage& stage, int layer);

  LayerKind kind() const { return stage_.config.Kind(layer_); }
  Attention& attention() const { return *attention_; }
  Ffn& ffn() const { return *ffn_; }
  const float* input_norm() const { return input_norm_; }
  const Bf16* input_mix() const { return connections_.empty() ? nullptr : connections_[0].mix(); }

  // See Sublayer.
  double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const;
  int EstimateKernels(int rows) const;
  void PlaceWeights(WeightPlacer& place);
  void Run(LayerContext& context, const float* next_norm, const Bf16* next_mix = nullptr) const;

 private:
  const Stage& stage_;
  int layer_;
  const float* input_norm_ = nullptr;
  std::unique_ptr<Attention> attention_;
  const float* post_attention_norm_ = nullptr;
  std::unique_ptr<Ffn> ffn_;
  std::vector<HyperConnection> connections_;  // One for each sublayer, or none.
};

// The stage's layers, and then its MTP layer if it has one.
std::vector<DecoderLayer> HeldLayers(const Stage& stage);

// Layers of one kind have the same sizes, so the planner, which tries very many stages, asks only one of them.
struct LayerGroup {
  DecoderLayer first;
  int count;
};

std::vector<LayerGroup> GroupByKind(const Stage& stage, LayerRange range);

// These two go by the whole model, so that they give the same answer on every stage.
void CheckLayerSizes(const Stage& stage, const SizeCheck& check);
ScratchSizes ScratchSizesOf(const Stage& stage);

}  // namespace winnow
