#pragma once

#include <cstddef>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "model/loading.h"
#include "model/shard.h"

// What one device holds of a model.
namespace winnow {

// Layers `begin` to `end` - 1.
struct LayerRange {
  int begin = 0;
  int end = 0;
};

struct ModelOptions {
  // All of them if absent. The embedding goes with the first layer; the head and the MTP layer go with the last.
  std::optional<LayerRange> layers;
  bool drafts = false;  // Throws Error if the checkpoint has no MTP layer. Only the last stage loads it.
  int rows = 0;         // The most in one pass.
  int logit_rows = 0;   // The most in one call of Logits or Draft.
  int context = 0;      // Above every position.
  int slots = 1;        // Above every row's, and every snapshot's.
  int rewind = 1;       // See device/recurrent_ops.h.
  // The indexer scores as many rows at once as fit in this, and at least kRowStep.
  size_t score_bytes = size_t{256} << 20;
  std::optional<CacheFormat> cache_format;  // If absent, BF16, or FP8 where the checkpoint declares it.
  bool bf16_activations = false;            // Even where the checkpoint declares FP8 or FP4 ones.
  Shard shard;
  int gathered_pages = 0;    // The most in a GatheredCache.
  int offloaded_layers = 0;  // The first so many sparse layers keep their routed experts in host memory.
  size_t expert_cache_bytes = 0;
  LoadProgress progress;
};

// Options, resolved against a checkpoint.
struct Stage {
  // Throws Error if the layers or the MTP layer do not exist, or if the model's sizes are beyond the devices' limits.
  Stage(const Checkpoint& checkpoint, const ModelOptions& options);

  Architecture config;
  LayerRange layers;
  bool first;
  bool last;
  bool drafts;  // It holds the MTP layer, whose index is layers.end.
  int rows;
  int logit_rows;
  int context;
  int slots;
  int rewind;
  size_t score_bytes;
  CacheFormat cache_format;
  bool fp8_activations;
  bool fp4_activations;
  Shard shard;
  int gathered_pages;
  bool offloads;

  int Heads() const { return shard.Heads(config.heads).count; }
  int PartialSampleCount() const { return CeilDiv(shard.WidestSlice(config.vocabulary), kPartialSampleTokens); }
  bool HandsOnSelection() const { return !last && config.Kind(layers.end).ReusesSelection(); }
  int HeldEnd() const { return layers.end + (drafts ? 1 : 0); }
};

}  // namespace winnow
