#include "engine/plan/speed_estimate.h"

#include <algorithm>
#include <cmath>

#include "model/bytes_read.h"

namespace winnow {
namespace {

// These are fitted to `bench step` on an H100 and an H200. A layer's time besides its reads...
constexpr double kLayerSeconds = 27e-6;
constexpr double kSecondsWithoutDependentLaunch = 20e-6;
constexpr double kContextParallelSeconds = 6e-6;
// ...and the share of the peak bandwidth at which it reads, with one row and with more.
constexpr double kOneRowEfficiency = 0.83;
constexpr double kBatchEfficiency = 0.75;

// These are assumed.
constexpr double kNvlinkGbPerS = 100;  // At least.
constexpr double kNvlinkLatency = 6.5e-6;
constexpr double kPcieLatency = 20e-6;
constexpr double kHopLatency = 100e-6;
constexpr double kHostBytesPerSecond = 100e9;

// In a sparse layer, if rows choose independently.
double DistinctExperts(const Architecture& config, int rows) {
  return config.experts * (1 - std::pow(1 - 1.0 * config.experts_per_token / std::max(config.experts, 1), rows));
}

// Of all of a step's collectives.
double CollectiveSeconds(const Architecture& config, const RankPlan& rank, const Card& card, int rows) {
  const double ranks = rank.shard.ranks;
  const double context_ranks = rank.shard.context_ranks;
  const double latency = card.link_gb_per_s >= kNvlinkGbPerS ? kNvlinkLatency : kPcieLatency;
  const auto exchange = [&](double values, double among) {
    return among > 1 ? latency + rows * values * sizeof(Bf16) * (among - 1) / among / card.link_gb_per_s / 1e9 : 0;
  };
  const double latents = config.heads / ranks * context_ranks * kKeyDim;
  const double layer = 2 * exchange(2.0 * config.hidden, ranks) + 2 * exchange(latents, context_ranks);
  return layer * (rank.layers.end - rank.layers.begin);
}

// For each of so many requests to get one token. A pipeline spreads them over its stages.
double RoundSeconds(const Checkpoint& checkpoint, const MemoryPlan& plan, int requests, int context) {
  const Architecture& config = checkpoint.config();
  const int batches = std::min(requests, plan.capacity.stages);
  const int rows = CeilDiv(requests, batches);
  double through = 0;
  double slowest = 0;
  double from_host = 0;  // All stages share it.
  for (size_t first = 0; first < plan.ranks.size(); first += plan.capacity.shard.ranks) {
    const RankPlan& rank = plan.ranks[first];
    const Card& card = *RecogniseCard(rank.device);
    const double uncached = static_cast<double>(rank.host_experts - rank.expert_cache) * rank.shard.ranks;
    const double host = uncached * DistinctExperts(config, rows) / std::max(config.experts, 1) / kHostBytesPerSecond;
    const double stage = EstimateStepSeconds(checkpoint, rank.Complete(plan.capacity), card, rows, context) +
                         CollectiveSeconds(config, rank, card, rows) + host;
    const double hop = kHopLatency + 1.0 * rows * config.ResidualWidth() * sizeof(Bf16) / card.link_gb_per_s / 1e9;
    through += stage + (plan.capacity.stages > 1 ? hop : 0);
    slowest = std::max(slowest, stage);
    from_host += host;
  }
  return std::max(through, batches * std::max(slowest, from_host));
}

}  // namespace

double EstimateStepSeconds(const Checkpoint& checkpoint, const Capacity& rank, const Card& card, int sequences,
                           int context) {
  const Architecture& config = checkpoint.config();
  const size_t bytes =
      FloorBytes(checkpoint, rank.ForModel(),
                 {.sequences = sequences, .context = context, .distinct_experts = DistinctExperts(config, sequences)});
  const LayerRange layers = rank.layers.value_or(LayerRange{0, config.LayerCount()});
  const double layer = kLayerSeconds + (card.capability < 90 ? kSecondsWithoutDependentLaunch : 0) +
                       (rank.shard.context_ranks > 1 ? kContextParallelSeconds : 0);
  const double bandwidth = card.memory_gb_per_s * 1e9 * (sequences == 1 ? kOneRowEfficiency : kBatchEfficiency);
  return layer * (layers.end - layers.begin) + static_cast<double>(bytes) / bandwidth;
}

std::optional<SpeedEstimate> EstimateSpeed(const Checkpoint& checkpoint, const MemoryPlan& plan) {
  const auto is_known = [](const RankPlan& rank) { return RecogniseCard(rank.device) != nullptr; };
  if (!std::ranges::all_of(plan.ranks, is_known)) return std::nullopt;
  const int context = std::min(SpeedEstimate::kContext, plan.capacity.context);
  const auto requests = static_cast<int>(
      std::min<int64_t>({SpeedEstimate::kMostRequests, plan.capacity.slots, plan.CacheTokens() / context}));
  return SpeedEstimate{.one_request = 1 / RoundSeconds(checkpoint, plan, 1, context),
                       .requests = requests,
                       .many_requests = requests / RoundSeconds(checkpoint, plan, requests, context)};
}

}  // namespace winnow
