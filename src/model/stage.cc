#include "model/stage.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"

namespace winnow {
namespace {

// The limits of device/tensors.h, under config.json's names.
void CheckDeviceLimits(const Checkpoint& checkpoint) {
  const auto require = [&](bool holds, std::string_view key, int value, std::string_view rule, int limit) {
    if (holds) return;
    throw Error("{}: {} is {}; it must be {}{}", (checkpoint.folder() / "config.json").string(), key, value, rule,
                limit);
  };
  const auto exactly = [&](std::string_view key, int value, int limit) {
    require(value == limit, key, value, "", limit);
  };
  const auto at_most = [&](std::string_view key, int value, int limit) {
    require(value <= limit, key, value, "at most ", limit);
  };
  const auto whole_steps = [&](std::string_view key, int value) {
    require(value % kColumnStep == 0, key, value, "a multiple of ", kColumnStep);
  };

  const ModelConfig& config = checkpoint.config();
  whole_steps("hidden_size", config.hidden);
  whole_steps("intermediate_size", config.dense_width);
  if (const auto& grouped = config.grouped) {
    const int dim = grouped->head_dim;
    require(dim == kBlockSide || dim == kMaxGroupedHeadDim, "head_dim", dim, fmt::format("{} or ", kBlockSide),
            kMaxGroupedHeadDim);
    return;
  }
  exactly("kv_lora_rank", config.latent_dim, kLatentDim);
  exactly("qk_rope_head_dim", config.rope_dim, kRopeDim);
  exactly("index_head_dim", config.index_dim, kIndexDim);
  at_most("index_n_heads", config.index_heads, kMaxIndexHeads);
  at_most("n_routed_experts", config.experts, kMaxExperts);
  at_most("num_experts_per_tok", config.experts_per_token, kMaxExpertsPerToken);
  at_most("n_group", config.expert_groups, kMaxExpertGroups);
  whole_steps("q_lora_rank", config.q_rank);
  whole_steps("qk_nope_head_dim", config.nope_dim);
  whole_steps("v_head_dim", config.value_dim);
  whole_steps("moe_intermediate_size", config.expert_width);
}

}  // namespace

Stage::Stage(const Checkpoint& checkpoint, const ModelOptions& options)
    : config(checkpoint.config()),
      layers(options.layers.value_or(LayerRange{0, config.LayerCount()})),
      first(layers.begin == 0),
      last(layers.end == config.LayerCount()),
      drafts(options.drafts && last),
      rows(options.rows),
      logit_rows(options.logit_rows),
      context(options.context),
      score_bytes(options.score_bytes),
      cache_format(
          options.cache_format.value_or(checkpoint.DeclaresFp8Cache() ? CacheFormat::kFp8 : CacheFormat::kBf16)),
      fp4_activations(checkpoint.DeclaresFp4Activations()),
      shard(options.shard) {
  CheckDeviceLimits(checkpoint);
  shard.Check(config);
  if (layers.begin < 0 || layers.begin >= layers.end || layers.end > config.LayerCount()) {
    throw Error("layers {}:{} are not a range within the model's 0:{}", layers.begin, layers.end, config.LayerCount());
  }
  if (options.drafts) checkpoint.RequireDraftLayer();
}

KvCache Stage::GroupedCache() const {
  if (!config.grouped) return {};
  return {.format = cache_format,
          .heads = shard.Heads(config.grouped->kv_heads).count,
          .head_dim = config.grouped->head_dim};
}

size_t Stage::TokenBytes() const {
  return config.grouped ? GroupedCache().PageBytes() / kPageTokens : LatentKeyBytes(cache_format);
}

Workload Stage::DeviceWorkload() const {
  const KvCache grouped = GroupedCache();
  const auto widest = [&](int width) { return Shard{0, shard.ranks}.Slice(width).count; };
  return {.rows = rows,
          .logit_rows = logit_rows,
          .vocabulary = config.vocabulary,
          .hidden = config.hidden,
          .heads = config.grouped ? 0 : Heads(),
          .q_rank = config.q_rank,
          .nope_dim = config.nope_dim,
          .index_heads = config.index_heads,
          .index_top_k = config.index_top_k,
          .dense_width = widest(config.dense_width),
          .expert_width = widest(config.expert_width * std::max(config.shared_experts, 1)),
          .experts = config.experts,
          .experts_per_token = config.experts_per_token,
          .grouped = config.grouped ? GroupedHeads{Heads(), grouped.heads, grouped.head_dim} : GroupedHeads{},
          .fp4_activations = fp4_activations};
}

}  // namespace winnow
