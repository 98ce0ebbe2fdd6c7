#include "checkpoint/modules.h"

#include <fmt/core.h>
#include <algorithm>

#include <utility>

namespace winnow {
namespace {

std::string LayerPrefix(const Architecture& config, int layer) {
  return fmt::format("{}layers.{}.", config.prefix, layer);
}

Module Linear(std::string name, int rows, int cols) { return {std::move(name), ModuleKind::kLinear, rows, cols}; }
Module Plain(std::string name, int rows, int cols) { return {std::move(name), ModuleKind::kPlain, rows, cols}; }
Module Bare(std::string name, int rows, int cols) { return {std::move(name), ModuleKind::kBare, rows, cols}; }
Module Table(std::string name, int rows, int cols = 1) { return {std::move(name), ModuleKind::kBias, rows, cols}; }
Module Norm(const std::string& name, int width) { return {name + ".weight", ModuleKind::kNorm, width}; }

MlpModules DescribeMlp(const std::string& prefix, int width, int hidden) {
  return {.gate = Linear(prefix + "gate_proj", width, hidden),
          .up = Linear(prefix + "up_proj", width, hidden),
          .down = Linear(prefix + "down_proj", hidden, width)};
}

// The MTP layer has the index LayerCount().
std::string PrefixOf(const Architecture& config, int layer) {
  return layer < config.LayerCount() ? LayerPrefix(config, layer) : DraftPrefix(config);
}

Module OutputProjection(const Architecture& config, const std::string& prefix) {
  return Linear(prefix + "o_proj", config.hidden, config.heads * config.value_dim);
}

IndexerModules DescribeIndexer(const Architecture& config, const std::string& prefix) {
  IndexerModules indexer{.wq_b = Linear(prefix + "wq_b", config.index_heads * config.index_dim, config.q_rank),
                         .wk = Linear(prefix + "wk", config.index_dim, config.hidden),
                         .k_norm = Norm(prefix + "k_norm", config.index_dim),
                         .k_norm_bias = {prefix + "k_norm.bias", ModuleKind::kBias, config.index_dim},
                         .weights_proj = Plain(prefix + "weights_proj", config.index_heads, config.hidden)};
  if (config.index_pool > 1) {
    indexer.pool = {.gate = Bare(prefix + "index_kpool_compress_gate", config.index_dim, config.hidden),
                    .position_bias = Table(prefix + "index_kpool_compress_ape", config.index_pool, config.index_dim)};
  }
  return indexer;
}

void Append(const MlpModules& mlp, std::vector<Module>& list) { list.insert(list.end(), {mlp.gate, mlp.up, mlp.down}); }

void Append(const MoeModules& moe, std::vector<Module>& list) {
  if (moe.shared) Append(*moe.shared, list);
  list.insert(list.end(), {moe.router, moe.bias});
  for (const MlpModules& expert : moe.experts) Append(expert, list);
}

void Append(const MlaModules& mla, std::vector<Module>& list) {
  list.insert(list.end(), {mla.q_a, mla.q_a_norm, mla.q_b, mla.kv_a, mla.kv_a_norm, mla.kv_b, mla.o});
  if (const auto& indexer = mla.indexer) {
    list.insert(list.end(), {indexer->wq_b, indexer->wk, indexer->k_norm, indexer->k_norm_bias, indexer->weights_proj});
    if (indexer->pool) list.insert(list.end(), {indexer->pool->gate, indexer->pool->position_bias});
  }
}

void Append(const GqaModules& gqa, std::vector<Module>& list) {
  for (const BiasedModule& projection : {gqa.q, gqa.k, gqa.v}) {
    list.push_back(projection.matrix);
    if (projection.bias) list.push_back(*projection.bias);
  }
  list.push_back(gqa.o);
}

void Append(const KdaModules& kda, std::vector<Module>& list) {
  list.insert(list.end(), kda.qkv.begin(), kda.qkv.end());
  list.insert(list.end(), kda.convolutions.begin(), kda.convolutions.end());
  list.insert(list.end(), {kda.decay_down, kda.decay_up, kda.decay_bias, kda.log_rate, kda.beta, kda.gate_down,
                           kda.gate_up, kda.o_norm, kda.o});
}

void AppendLayer(const Architecture& config, int layer, std::vector<Module>& list) {
  if (config.HasStreams(layer)) {
    for (const auto& [mix, bias, scale] : DescribeHyperConnections(config, layer)) {
      list.insert(list.end(), {mix, bias, scale});
    }
  }
  const NormModules norms = DescribeNorms(config, layer);
  list.push_back(norms.input);
  switch (config.Kind(layer).attention) {
    case AttentionKind::kMla:
      Append(DescribeMla(config, layer), list);
      break;
    case AttentionKind::kGqa:
      Append(DescribeGqa(config, layer), list);
      break;
    case AttentionKind::kKda:
      Append(DescribeKda(config, layer), list);
      break;
  }
  list.push_back(norms.post_attention);
  switch (config.Kind(layer).ffn) {
    case FfnKind::kDense:
      Append(DescribeDenseFfn(config, layer), list);
      break;
    case FfnKind::kMoe:
      Append(DescribeMoe(config, layer), list);
      break;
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
  const std::string_view own = config.draft.names.prefix;
  return own.empty() ? LayerPrefix(config, config.LayerCount() + config.dropped_layers) : std::string(own);
}

bool IsHarmless(std::string_view name, const Architecture& config) {
  if (name.starts_with("model.visual.") || name.ends_with("rotary_emb.inv_freq") || IsAttentionScale(name)) return true;
  for (int dropped = 0; dropped < config.dropped_layers; ++dropped) {
    if (name.starts_with(LayerPrefix(config, config.LayerCount() + dropped))) return true;
  }
  if (config.tied_head && name == "lm_head.weight") return true;
  for (const Module& copy : ListDraftCopies(config)) {
    if (name.starts_with(copy.name + ".")) return true;
  }
  for (int layer = 0; layer < config.LayerCount(); ++layer) {
    if (config.layers[layer].ReusesSelection() && name.starts_with(LayerPrefix(config, layer) + "self_attn.indexer."))
      return true;
  }
  return false;
}

OuterModules DescribeOuter(const Architecture& config) {
  const std::string prefix(config.prefix);
  const Module embedding = Plain(prefix + "embed_tokens", config.vocabulary, config.hidden);
  return {.embedding = embedding,
          .final_norm = Norm(prefix + "norm", config.hidden),
          .head = config.tied_head ? embedding : Plain("lm_head", config.vocabulary, config.hidden)};
}

DraftModules DescribeDraft(const Architecture& config) {
  const DraftNames& names = config.draft.names;
  const auto path = [&](std::string_view name) { return DraftPrefix(config).append(name); };
  return {.embedding_norm = Norm(path(names.embedding_norm), config.hidden),
          .state_norm = Norm(path(names.state_norm), config.hidden),
          .join = Plain(path(names.join), config.hidden, 2 * config.hidden),
          .final_norm = Norm(path(names.final_norm), config.hidden)};
}

NormModules DescribeNorms(const Architecture& config, int layer) {
  const std::string prefix = PrefixOf(config, layer);
  return {.input = Norm(prefix + "input_layernorm", config.hidden),
          .post_attention = Norm(prefix + "post_attention_layernorm", config.hidden)};
}

MlaModules DescribeMla(const Architecture& config, int layer) {
  const std::string prefix = PrefixOf(config, layer) + "self_attn.";
  MlaModules mla{
      .q_a = Linear(prefix + "q_a_proj", config.q_rank, config.hidden),
      .q_a_norm = Norm(prefix + "q_a_layernorm", config.q_rank),
      .q_b = Linear(prefix + "q_b_proj", config.heads * (config.nope_dim + config.rope_dim), config.q_rank),
      .kv_a = Linear(prefix + "kv_a_proj_with_mqa", config.latent_dim + config.rope_dim, config.hidden),
      .kv_a_norm = Norm(prefix + "kv_a_layernorm", config.latent_dim),
      .kv_b = Linear(prefix + "kv_b_proj", config.heads * (config.nope_dim + config.value_dim), config.latent_dim),
      .o = OutputProjection(config, prefix)};
  if (config.Kind(layer).indexer) mla.indexer = DescribeIndexer(config, prefix + "indexer.");
  return mla;
}

GqaModules DescribeGqa(const Architecture& config, int layer) {
  const std::string prefix = PrefixOf(config, layer) + "self_attn.";
  const auto projection = [&](const char* name, int heads) {
    BiasedModule module{.matrix = Linear(prefix + name, heads * config.gqa.head_dim, config.hidden)};
    if (config.gqa.biased) module.bias = {prefix + name + ".bias", ModuleKind::kBias, module.matrix.rows};
    return module;
  };
  return {.q = projection("q_proj", config.heads),
          .k = projection("k_proj", config.gqa.kv_heads),
          .v = projection("v_proj", config.gqa.kv_heads),
          .o = OutputProjection(config, prefix)};
}

KdaModules DescribeKda(const Architecture& config, int layer) {
  const std::string prefix = PrefixOf(config, layer) + "self_attn.";
  const KdaConfig& kda = config.kda;
  const int channels = kda.heads * kda.head_dim;
  const auto projection = [&](const char* name) { return Linear(prefix + name + "_proj", channels, config.hidden); };
  const auto convolution = [&](const char* name) {
    return Table(prefix + name + "_conv1d.weight", channels, kda.conv_taps);
  };
  return {.qkv = {projection("q"), projection("k"), projection("v")},
          .convolutions = {convolution("q"), convolution("k"), convolution("v")},
          .decay_down = Linear(prefix + "f_a_proj", kda.head_dim, config.hidden),
          .decay_up = Linear(prefix + "f_b_proj", channels, kda.head_dim),
          .decay_bias = Table(prefix + "dt_bias", channels),
          .log_rate = Table(prefix + "A_log", kda.heads),
          .beta = Linear(prefix + "b_proj", kda.heads, config.hidden),
          .gate_down = Linear(prefix + "g_a_proj", kda.head_dim, config.hidden),
          .gate_up = Linear(prefix + "g_b_proj", channels, kda.head_dim),
          .o_norm = Norm(prefix + "o_norm", kda.head_dim),
          .o = Linear(prefix + "o_proj", config.hidden, channels)};
}

std::array<HyperConnectionModules, 2> DescribeHyperConnections(const Architecture& config, int layer) {
  const int mixes = config.streams.count * (config.streams.count + 2);
  const auto describe = [&](const char* name) -> HyperConnectionModules {
    const std::string prefix = PrefixOf(config, layer) + name;
    return {Bare(prefix + "fn", mixes, config.ResidualWidth()), Table(prefix + "base", mixes),
            Table(prefix + "scale", 3)};
  };
  return {describe("hc_attn_"), describe("hc_ffn_")};
}

MlpModules DescribeDenseFfn(const Architecture& config, int layer) {
  return DescribeMlp(PrefixOf(config, layer) + "mlp.", config.dense_width, config.hidden);
}

MoeModules DescribeMoe(const Architecture& config, int layer) {
  const std::string prefix = PrefixOf(config, layer) + "mlp.";
  MoeModules moe{.router = Plain(prefix + "gate", config.experts, config.hidden),
                 .bias = {prefix + "gate.e_score_correction_bias", ModuleKind::kRouterBias, config.experts}};
  if (config.shared_experts > 0) {
    moe.shared = DescribeMlp(prefix + "shared_experts.", config.shared_experts * config.expert_width, config.hidden);
  }
  for (int expert = 0; expert < config.experts; ++expert) {
    moe.experts.push_back(
        DescribeMlp(fmt::format("{}experts.{}.", prefix, expert), config.expert_width, config.hidden));
  }
  return moe;
}

std::vector<Module> ListTargetModules(const Architecture& config) {
  const OuterModules outer = DescribeOuter(config);
  std::vector<Module> list{outer.embedding, outer.final_norm};
  if (!config.tied_head) list.push_back(outer.head);
  for (int layer = 0; layer < config.LayerCount(); ++layer) AppendLayer(config, layer, list);
  return list;
}

std::vector<Module> ListDraftModules(const Architecture& config) {
  const DraftModules draft = DescribeDraft(config);
  std::vector<Module> list{draft.embedding_norm, draft.state_norm, draft.join, draft.final_norm};
  AppendLayer(config, config.LayerCount(), list);
  return list;
}

std::vector<Module> ListDraftCopies(const Architecture& config) {
  if (!config.draft.names.has_copies) return {};
  const std::string prefix = DraftPrefix(config);
  return {Plain(prefix + "embed_tokens", config.vocabulary, config.hidden),
          Plain(prefix + "shared_head.head", config.vocabulary, config.hidden)};
}

}  // namespace winnow
