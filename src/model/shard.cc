#include "model/shard.h"

#include <algorithm>

#include "base/error.h"
#include "comm/communicator.h"

namespace winnow {

void Shard::Check(const Architecture& config) const {
  const auto refuse = [&](const char* key, int value) {
    throw Error("--tensor-parallel-size is {}, which does not divide the model's {} of {}", ranks, key, value);
  };
  if (ranks > kMaxGroupRanks) {
    throw Error("--tensor-parallel-size is {}, but the most is {}. Add -pp for more ranks", ranks, kMaxGroupRanks);
  }
  if (config.heads % ranks != 0) refuse("num_attention_heads", config.heads);
  if (const auto& grouped = config.grouped;
      grouped && grouped->kv_heads % ranks != 0 && ranks % grouped->kv_heads != 0) {
    refuse("num_key_value_heads", grouped->kv_heads);
  }
  for (const auto& [key, total] : {std::pair{"vocab_size", config.vocabulary},
                                   {"hidden_size", config.declares_draft_layer ? 2 * config.hidden : 0},
                                   {"intermediate_size", config.dense_width},
                                   {"moe_intermediate_size", config.expert_width},
                                   {"shared experts' width", config.expert_width * config.shared_experts}}) {
    if (total > 0 && Shard{ranks - 1, ranks}.Slice(total).count <= 0) refuse(key, total);
  }
}

Range Shard::Slice(int total) const {
  const int part = RoundUp(CeilDiv(total, ranks), kColumnStep);
  return {rank * part, std::min(part, total - rank * part)};
}

Range Shard::Heads(int heads) const { return {rank * heads / ranks, CeilDiv(heads, ranks)}; }

OuterModules Shard::Outer(const Architecture& config) const {
  OuterModules modules = DescribeOuter(config);
  if (ranks > 1) modules.head.row_slice = Slice(config.vocabulary);
  return modules;
}

LayerModules Shard::Layer(const Architecture& config, int layer) const {
  LayerModules modules = DescribeLayer(config, layer);
  if (ranks == 1) return modules;

  const auto of_heads = [&](int total, int heads) {
    const Range held = Heads(heads);
    return Range{held.first * (total / heads), held.count * (total / heads)};
  };
  const auto slice_biased = [&](BiasedModule& module, int heads) {
    module.matrix.row_slice = of_heads(module.matrix.rows, heads);
    if (module.bias) module.bias->row_slice = module.matrix.row_slice;
  };
  const auto slice_mlp = [&](MlpModules& mlp) {
    mlp.gate.row_slice = mlp.up.row_slice = mlp.down.col_slice = Slice(mlp.gate.rows);
  };

  if (auto& latent = modules.latent) {
    for (Module* module : {&latent->q_b, &latent->kv_b}) module->row_slice = of_heads(module->rows, config.heads);
  }
  if (auto& grouped = modules.grouped; grouped && config.grouped) {
    slice_biased(grouped->q, config.heads);
    slice_biased(grouped->k, config.grouped->kv_heads);
    slice_biased(grouped->v, config.grouped->kv_heads);
  }
  modules.o.col_slice = of_heads(modules.o.cols, config.heads);
  if (modules.shared) slice_mlp(*modules.shared);
  if (modules.routed) std::ranges::for_each(modules.routed->experts, slice_mlp);
  return modules;
}

DraftModules Shard::Draft(const Architecture& config) const {
  DraftModules modules = DescribeDraft(config);
  if (ranks > 1) modules.join.col_slice = Slice(modules.join.cols);
  return modules;
}

}  // namespace winnow
