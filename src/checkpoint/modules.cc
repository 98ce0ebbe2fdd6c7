#include "checkpoint/modules.h"

#include <fmt/core.h>
#include <algorithm>

#include <utility>

namespace winnow {
namespace {

std::string LayerPrefix(int layer) { return fmt::format("model.layers.{}.", layer); }

Module Linear(std::string name, int rows, int cols) { return {std::move(name), ModuleKind::kLinear, rows, cols}; }
Module Plain(std::string name, int rows, int cols) { return {std::move(name), ModuleKind::kPlain, rows, cols}; }
Module Norm(const std::string& name, int width) { return {name + ".weight", ModuleKind::kNorm, width}; }

MlpModules DescribeMlp(const std::string& prefix, int width, int hidden) {
  return {.gate = Linear(prefix + "gate_proj", width, hidden),
          .up = Linear(prefix + "up_proj", width, hidden),
          .down = Linear(prefix + "down_proj", hidden, width)};
}

LatentModules DescribeLatent(const Architecture& config, const std::string& prefix) {
  return {.q_a = Linear(prefix + "q_a_proj", config.q_rank, config.hidden),
          .q_a_norm = Norm(prefix + "q_a_layernorm", config.q_rank),
          .q_b = Linear(prefix + "q_b_proj", config.heads * (config.nope_dim + config.rope_dim), config.q_rank),
          .kv_a = Linear(prefix + "kv_a_proj_with_mqa", config.latent_dim + config.rope_dim, config.hidden),
          .kv_a_norm = Norm(prefix + "kv_a_layernorm", config.latent_dim),
          .kv_b = Linear(prefix + "kv_b_proj", config.heads * (config.nope_dim + config.value_dim), config.latent_dim)};
}

GroupedModules DescribeGrouped(const Architecture& config, const GroupedAttention& grouped, const std::string& prefix) {
  const auto projection = [&](const char* name, int heads) {
    BiasedModule module{.matrix = Linear(prefix + name, heads * grouped.head_dim, config.hidden)};
    if (grouped.biased) module.bias = {prefix + name + ".bias", ModuleKind::kBias, module.matrix.rows};
    return module;
  };
  return {.q = projection("q_proj", config.heads),
          .k = projection("k_proj", grouped.kv_heads),
          .v = projection("v_proj", grouped.kv_heads)};
}

IndexerModules DescribeIndexer(const Architecture& config, const std::string& prefix) {
  return {.wq_b = Linear(prefix + "wq_b", config.index_heads * config.index_dim, config.q_rank),
          .wk = Linear(prefix + "wk", config.index_dim, config.hidden),
          .k_norm = Norm(prefix + "k_norm", config.index_dim),
          .k_norm_bias = {prefix + "k_norm.bias", ModuleKind::kBias, config.index_dim},
          .weights_proj = Plain(prefix + "weights_proj", config.index_heads, config.hidden)};
}

RoutedModules DescribeRouted(const Architecture& config, const std::string& prefix) {
  RoutedModules routed{.router = Plain(prefix + "gate", config.experts, config.hidden),
                       .bias = {prefix + "gate.e_score_correction_bias", ModuleKind::kRouterBias, config.experts}};
  for (int expert = 0; expert < config.experts; ++expert) {
    routed.experts.push_back(
        DescribeMlp(fmt::format("{}experts.{}.", prefix, expert), config.expert_width, config.hidden));
  }
  return routed;
}

void Append(const MlpModules& mlp, std::vector<Module>& list) { list.insert(list.end(), {mlp.gate, mlp.up, mlp.down}); }

void Append(const LayerModules& layer, std::vector<Module>& list) {
  list.push_back(layer.input_norm);
  if (const auto& latent = layer.latent) {
    list.insert(list.end(),
                {latent->q_a, latent->q_a_norm, latent->q_b, latent->kv_a, latent->kv_a_norm, latent->kv_b});
  }
  if (const auto& grouped = layer.grouped) {
    for (const BiasedModule& projection : {grouped->q, grouped->k, grouped->v}) {
      list.push_back(projection.matrix);
      if (projection.bias) list.push_back(*projection.bias);
    }
  }
  list.insert(list.end(), {layer.o, layer.post_attention_norm});
  if (const auto& indexer = layer.indexer) {
    list.insert(list.end(), {indexer->wq_b, indexer->wk, indexer->k_norm, indexer->k_norm_bias, indexer->weights_proj});
  }
  if (layer.shared) Append(*layer.shared, list);
  if (layer.routed) {
    list.insert(list.end(), {layer.routed->router, layer.routed->bias});
    for (const MlpModules& expert : layer.routed->experts) Append(expert, list);
  }
}

// For an FP8 cache with one scale a layer, or for FP8 attention. Our FP8 cache finds each token's own scales. Tools
// hang these on self_attn or on one of its children.
bool IsAttentionScale(std::string_view name) {
  constexpr std::string_view kEnds[] = {".k_scale",    ".v_scale",      ".kv_scale",         ".q_scale",
                                        ".prob_scale", ".output_scale", ".prob_output_scale"};
  return name.find(".self_attn.") != name.npos && name.find(".indexer.") == name.npos &&
         std::ranges::any_of(kEnds, [&](std::string_view end) { return name.ends_with(end); });
}

}  // namespace

std::string DraftPrefix(const Architecture& config) {
  return config.grouped ? "model.mtp_layers.0." : LayerPrefix(config.LayerCount() + config.dropped_layers);
}

bool IsHarmless(std::string_view name, const Architecture& config) {
  if (name.ends_with("rotary_emb.inv_freq") || IsAttentionScale(name)) return true;
  for (int dropped = 0; dropped < config.dropped_layers; ++dropped) {
    if (name.starts_with(LayerPrefix(config.LayerCount() + dropped))) return true;
  }
  if (config.grouped) return config.tied_head && name == "lm_head.weight";
  for (const Module& copy : ListDraftCopies(config)) {
    if (name.starts_with(copy.name + ".")) return true;
  }
  for (int layer = 0; layer < config.LayerCount(); ++layer) {
    if (!config.layers[layer].indexer && name.starts_with(LayerPrefix(layer) + "self_attn.indexer.")) return true;
  }
  return false;
}

OuterModules DescribeOuter(const Architecture& config) {
  return {.embedding = Plain("model.embed_tokens", config.vocabulary, config.hidden),
          .final_norm = Norm("model.norm", config.hidden),
          .head = Plain(config.tied_head ? "model.embed_tokens" : "lm_head", config.vocabulary, config.hidden)};
}

LayerModules DescribeLayer(const Architecture& config, int layer) {
  const std::string prefix = layer < config.LayerCount() ? LayerPrefix(layer) : DraftPrefix(config);
  const std::string attention = prefix + "self_attn.";
  const std::string mlp = prefix + "mlp.";
  LayerModules modules{
      .input_norm = Norm(prefix + "input_layernorm", config.hidden),
      .o = Linear(attention + "o_proj", config.hidden, config.heads * config.value_dim),
      .post_attention_norm = Norm(prefix + "post_attention_layernorm", config.hidden),
  };
  if (config.grouped) {
    modules.grouped = DescribeGrouped(config, *config.grouped, attention);
  } else {
    modules.latent = DescribeLatent(config, attention);
  }
  const LayerKind kind = config.Kind(layer);
  if (kind.indexer) modules.indexer = DescribeIndexer(config, attention + "indexer.");
  if (kind.sparse) modules.routed = DescribeRouted(config, mlp);
  if (!kind.sparse) {
    modules.shared = DescribeMlp(mlp, config.dense_width, config.hidden);
  } else if (config.shared_experts > 0) {
    modules.shared = DescribeMlp(mlp + "shared_experts.", config.shared_experts * config.expert_width, config.hidden);
  }
  return modules;
}

DraftModules DescribeDraft(const Architecture& config) {
  const std::string prefix = DraftPrefix(config);
  if (config.grouped) {
    return {.embedding_norm = Norm(prefix + "token_layernorm", config.hidden),
            .state_norm = Norm(prefix + "hidden_layernorm", config.hidden),
            .join = Plain(prefix + "input_proj", config.hidden, 2 * config.hidden),
            .final_norm = Norm(prefix + "final_layernorm", config.hidden)};
  }
  return {.embedding_norm = Norm(prefix + "enorm", config.hidden),
          .state_norm = Norm(prefix + "hnorm", config.hidden),
          .join = Plain(prefix + "eh_proj", config.hidden, 2 * config.hidden),
          .final_norm = Norm(prefix + "shared_head.norm", config.hidden)};
}

std::vector<Module> ListTargetModules(const Architecture& config) {
  const OuterModules outer = DescribeOuter(config);
  std::vector<Module> list{outer.embedding, outer.final_norm};
  if (!config.tied_head) list.push_back(outer.head);
  for (int layer = 0; layer < config.LayerCount(); ++layer) Append(DescribeLayer(config, layer), list);
  return list;
}

std::vector<Module> ListDraftModules(const Architecture& config) {
  const DraftModules draft = DescribeDraft(config);
  std::vector<Module> list{draft.embedding_norm, draft.state_norm, draft.join, draft.final_norm};
  Append(DescribeLayer(config, config.LayerCount()), list);
  return list;
}

std::vector<Module> ListDraftCopies(const Architecture& config) {
  if (config.grouped) return {};
  const std::string prefix = DraftPrefix(config);
  return {Plain(prefix + "embed_tokens", config.vocabulary, config.hidden),
          Plain(prefix + "shared_head.head", config.vocabulary, config.hidden)};
}

}  // namespace winnow
