#include "model/bytes_read.h"

#include <algorithm>
#include <cmath>

#include "model/layers/decoder_layer.h"

namespace winnow {
namespace {

double EmbeddingBytes(const Architecture& config, int rows) { return 1.0 * rows * config.hidden * sizeof(Bf16); }

// Each draft step has one row of each sequence, and those are taken to route independently.
double DraftBytes(const Checkpoint& checkpoint, const Stage& stage, const StepShape& step) {
  if (step.drafts == 0) return 0;
  const Architecture& config = stage.config;
  const double unchosen = 1 - 1.0 * config.experts_per_token / std::max(config.experts, 1);
  LayerWork work{.sequences = step.sequences,
                 .context = step.context,
                 .distinct_experts = config.experts * (1 - std::pow(unchosen, step.sequences))};
  const DraftModules draft = stage.shard.Draft(config);
  const DecoderLayer layer(stage, config.LayerCount());
  const double around_layer = EmbeddingBytes(config, step.sequences) +
                              StoredBytes(checkpoint, {draft.embedding_norm, draft.state_norm, draft.join,
                                                       draft.final_norm, stage.shard.Outer(config).head});
  const double first = around_layer + layer.BytesRead(checkpoint, work);
  work.runs_indexers = !config.drafts_share_selection;
  return first + (step.drafts - 1) * (around_layer + layer.BytesRead(checkpoint, work));
}

}  // namespace

double StoredBytes(const Checkpoint& checkpoint, std::initializer_list<Module> modules) {
  size_t bytes = 0;
  for (const Module& module : modules) bytes += checkpoint.StoredBytes(module);
  return static_cast<double>(bytes);
}

double StoredBytes(const Checkpoint& checkpoint, const MlpModules& mlp) {
  return StoredBytes(checkpoint, {mlp.gate, mlp.up, mlp.down});
}

size_t FloorBytes(const Checkpoint& checkpoint, const ModelOptions& options, const StepShape& step) {
  const Stage stage(checkpoint, options);
  const LayerWork work{step.sequences, step.rows, step.context, step.distinct_experts};
  double bytes = stage.first ? EmbeddingBytes(stage.config, step.sequences * step.rows) : 0;
  for (int layer = stage.layers.begin; layer < stage.layers.end; ++layer) {
    bytes += DecoderLayer(stage, layer).BytesRead(checkpoint, work);
  }
  const OuterModules outer = stage.shard.Outer(stage.config);
  if (stage.last) bytes += StoredBytes(checkpoint, {outer.final_norm, outer.head});
  if (stage.drafts) bytes += DraftBytes(checkpoint, stage, step);
  return static_cast<size_t>(std::llround(bytes));
}

}  // namespace winnow
