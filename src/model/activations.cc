#include "model/activations.h"

#include <algorithm>

namespace winnow {
namespace {

Normed TakeNormed(const Stage& stage, int width, Arena& arena) {
  const size_t count = static_cast<size_t>(stage.rows) * width;
  return {arena.Take<Bf16>(count), arena.Take<float>(count / kNormTile), width, stage.config.norm_epsilon};
}

Hidden TakeHidden(const Stage& stage, Arena& arena) {
  return {.residual = arena.Take<Bf16>(static_cast<size_t>(stage.rows) * stage.config.hidden),
          .normed = TakeNormed(stage, stage.config.hidden, arena)};
}

size_t ScoreCount(const Stage& stage) {
  const size_t stride = RoundUp(stage.context, kPageTokens);
  return std::clamp(stage.score_bytes / sizeof(float), kRowStep * stride, RoundUp(stage.rows, kRowStep) * stride);
}

ContextParallelArrays TakeContextParallel(const Stage& stage, Arena& arena) {
  const int ranks = stage.shard.context_ranks;
  const size_t rows = std::min(stage.rows, kMaxExactRows);
  const size_t queries = rows * ranks * stage.Heads();
  const size_t pages = static_cast<size_t>(stage.gathered_pages) * ranks;
  const size_t top_k = stage.config.index_top_k;
  KeyCandidates candidates{.top_k = stage.config.index_top_k, .ranks = ranks};
  candidates.words = arena.Take<int32_t>(rows * ranks * candidates.RankWords());
  return {.queries = arena.Take<Bf16>(queries * kKeyDim),
          .sums = arena.Take<Bf16>(queries * kLatentDim),
          .log_totals = arena.Take<float>(queries),
          .candidates = candidates,
          .own_selection = arena.Take<int32_t>(stage.rows * top_k),
          .latent_pages = arena.Take<std::byte>(pages * kPageTokens * LatentKeyBytes(stage.cache_format)),
          .index_pages = arena.Take<IndexPage>(pages)};
}

}  // namespace

Activations LayOutActivations(const Stage& stage, const ScratchSizes& sizes, Arena& arena) {
  const Architecture& config = stage.config;
  WINNOW_CHECK(stage.rows > 0 && stage.context > 0);
  const size_t rows = stage.rows;
  const int index_heads = sizes.workload.index_heads;
  const size_t scores = index_heads > 0 ? ScoreCount(stage) : 0;
  const int shares = sizes.workload.row_shares;
  const size_t query_rows = shares > 1 ? shares * RowShare(stage.rows, shares) : stage.rows;
  const size_t queries = query_rows * sizes.query_width;
  Activations result{
      .hidden = TakeHidden(stage, arena),
      .queries = arena.Take<Bf16>(queries),
      .index_queries = {.heads = index_heads,
                        .values = arena.Take<Fp8>(rows * index_heads * kIndexDim),
                        .weights = arena.Take<float>(rows * index_heads)},
      .scores = arena.Take<float>(scores),
      .score_count = scores,
      .selection = arena.Take<int32_t>(rows * sizes.workload.index_top_k),
      .attended = arena.Take<Bf16>(rows * sizes.attended_width),
      .projected = arena.Take<Bf16>(rows * sizes.projected_width),
  };
  if (config.streams.count > 1) {
    result.streams = {.values = arena.Take<Bf16>(rows * config.ResidualWidth()),
                      .width = config.hidden,
                      .norm_epsilon = config.norm_epsilon,
                      .sums = arena.Take<float>(rows * config.hidden / Streams::kPartColumns * Streams::kSums),
                      .logits = arena.Take<float>(rows * kStreamMixes)};
  }
  if (stage.last) result.logits = arena.Take<float>(static_cast<size_t>(stage.logit_rows) * config.vocabulary);
  if (stage.drafts) {
    result.joined = arena.Take<Bf16>(rows * 2 * config.hidden);
    result.draft_input = TakeHidden(stage, arena);
  }
  if (stage.shard.ranks > 1) {
    const size_t lines = stage.last ? stage.logit_rows : 0;
    result.partial = arena.Take<Bf16>(std::max(rows * config.hidden, shares > 1 ? queries : 0));
    result.partial_samples = arena.Take<PartialSample>(lines * stage.shard.ranks * stage.PartialSampleCount());
    result.undecided = arena.Take<int32_t>(lines);
  }
  if (stage.shard.context_ranks > 1) result.context_parallel = TakeContextParallel(stage, arena);
  return result;
}

}  // namespace winnow
