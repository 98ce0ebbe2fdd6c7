#include "model/buffers.h"

#include <algorithm>

namespace winnow {
namespace {

// So that a cache's size is proportional to its pages.
static_assert(kPageTokens * kKeyDim % Arena::kAlignment == 0 && sizeof(KvScales) % Arena::kAlignment == 0 &&
              kPageTokens * sizeof(Fp8Key) % Arena::kAlignment == 0 && sizeof(IndexPage) % Arena::kAlignment == 0);

Hidden TakeHidden(const Stage& stage, Arena& arena) {
  const size_t count = static_cast<size_t>(stage.rows) * stage.config.hidden;
  return {.residual = arena.Take<Bf16>(count),
          .normed = {.values = arena.Take<Bf16>(count),
                     .squares = arena.Take<float>(count / kNormTile),
                     .width = stage.config.hidden,
                     .epsilon = stage.config.norm_epsilon}};
}

size_t ScoreCount(const Stage& stage) {
  if (stage.config.grouped) return 0;
  const size_t stride = RoundUp(stage.context, kPageTokens);
  return std::clamp(stage.score_bytes / sizeof(float), kScoreRowStep * stride,
                    RoundUp(stage.rows, kScoreRowStep) * stride);
}

LayerCache TakeCache(const Stage& stage, int layer, size_t pages, Arena& arena) {
  auto* const keys = arena.Take<std::byte>(pages * kPageTokens * stage.TokenBytes());
  if (stage.config.grouped) {
    LayerCache cache{.grouped = stage.GroupedCache()};
    cache.grouped.pages = keys;
    return cache;
  }
  return {.latent = {keys, stage.cache_format},
          .index = stage.config.Kind(layer).indexer ? arena.Take<IndexPage>(pages) : nullptr};
}

}  // namespace

Activations LayOutActivations(const Stage& stage, Arena& arena) {
  const Architecture& config = stage.config;
  WINNOW_CHECK(stage.rows > 0 && stage.context > 0);
  const size_t rows = stage.rows;
  Activations result{
      .hidden = TakeHidden(stage, arena),
      .queries = arena.Take<Bf16>(rows * stage.Heads() * (config.grouped ? config.grouped->head_dim : kKeyDim)),
      .index_queries = {.heads = config.index_heads,
                        .values = arena.Take<Fp8>(rows * config.index_heads * kIndexDim),
                        .weights = arena.Take<float>(rows * config.index_heads)},
      .scores = arena.Take<float>(ScoreCount(stage)),
      .score_count = ScoreCount(stage),
      .selection = arena.Take<int32_t>(rows * config.index_top_k),
      .attended = arena.Take<Bf16>(rows * stage.Heads() * config.value_dim),
  };
  for (int layer = stage.layers.begin; layer < stage.HeldEnd(); ++layer) {
    result.chosen.push_back(config.Kind(layer).sparse ? arena.Take<int32_t>(rows * config.experts_per_token) : nullptr);
  }
  if (stage.last) result.logits = arena.Take<float>(static_cast<size_t>(stage.logit_rows) * config.vocabulary);
  if (stage.drafts) {
    result.joined = arena.Take<Bf16>(rows * 2 * config.hidden);
    result.draft_input = TakeHidden(stage, arena);
  }
  if (stage.shard.ranks > 1) {
    const size_t lines = stage.last ? stage.logit_rows : 0;
    result.partial = arena.Take<Bf16>(rows * config.hidden);
    result.proposals = arena.Take<Proposal>(lines * stage.shard.ranks * stage.ProposalParts());
    result.undecided = arena.Take<int32_t>(lines);
  }
  return result;
}

std::vector<LayerCache> LayOutCaches(const Stage& stage, int pages, Arena& arena) {
  std::vector<LayerCache> caches;
  for (int layer = stage.layers.begin; layer < stage.HeldEnd(); ++layer) {
    caches.push_back(TakeCache(stage, layer, pages, arena));
  }
  return caches;
}

}  // namespace winnow
