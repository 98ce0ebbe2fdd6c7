#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "model/loading.h"
#include "model/shard.h"

// What one device holds of a model, and what that costs.
namespace winnow {

// Layers `begin` to `end` - 1.
struct LayerRange {
  int begin = 0;
  int end = 0;
};

// The indexer takes rows in multiples of this, so that every chunk of every array stays aligned to 16 bytes.
inline constexpr int kScoreRowStep = 4;

struct ModelOptions {
  // All of them if absent. The embedding goes with the first layer; the head and the MTP layer go with the last.
  std::optional<LayerRange> layers;
  bool drafts = false;  // Throws Error if the checkpoint has no MTP layer. Only the last stage loads it.
  int rows = 0;         // The most in one pass.
  int logit_rows = 0;   // The most in one call of Logits or Draft.
  int context = 0;      // Above every position.
  // The indexer scores as many rows at once as fit in this, and at least kScoreRowStep.
  size_t score_bytes = size_t{256} << 20;
  std::optional<CacheFormat> cache_format;  // If absent, BF16, or FP8 where the checkpoint declares it.
  Shard shard;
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
  size_t score_bytes;
  CacheFormat cache_format;
  bool fp4_weights;
  Shard shard;

  int Heads() const { return shard.Heads(config.heads).count; }
  KvCache GroupedCache() const;  // Without pages. It has no heads unless attention is grouped.
  int ProposalParts() const { return CeilDiv(Shard{0, shard.ranks}.Slice(config.vocabulary).count, kProposalTokens); }
  int HeldEnd() const { return layers.end + (drafts ? 1 : 0); }
  size_t TokenBytes() const;  // In one layer's latent or grouped cache.
  Workload DeviceWorkload() const;
};

// Exactly what a Model will allocate, in bytes of device memory. No weight is read.
struct WeightMemory {
  size_t bytes = 0;
  std::vector<MatrixShape> matrices;
};

struct BufferMemory {
  size_t activations = 0;
  size_t workspace = 0;  // The device's own.
  size_t page = 0;       // kPageTokens tokens in every cache of the stage.
};

// This visits every module, and so is by far the slower. It throws Error if the device cannot hold one of them.
WeightMemory PlanWeights(const Checkpoint& checkpoint, const Stage& stage, const DeviceSpec& device);
BufferMemory PlanBuffers(const Stage& stage, const DeviceSpec& device);

struct ModelMemory : BufferMemory {
  size_t weights = 0;

  size_t Total(size_t pages) const { return weights + activations + workspace + pages * page; }
};

// Both together.
ModelMemory PlanModel(const Checkpoint& checkpoint, const ModelOptions& options, const DeviceSpec& device);

struct StepShape {
  int sequences = 1;
  int rows = 1;                 // Of each sequence.
  int context = 0;              // Cached tokens of each sequence.
  double distinct_experts = 0;  // In a sparse layer, on average.
  int drafts = 0;
};

// The least that a decode step reads: the weights that it needs, at their size in the checkpoint, and its cache rows.
// A weight counts once in the target's pass, and once in each draft step, since each waits for the one before.
size_t FloorBytes(const Checkpoint& checkpoint, const ModelOptions& options, const StepShape& step);

}  // namespace winnow
