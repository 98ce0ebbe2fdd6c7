#include "engine/plan/partition.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <limits>

#include "base/error.h"

namespace winnow {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Split {
  double score = kInfinity;
  std::vector<LayerRange> ranges;
};

// The split of the least score. `extend` adds a stage to the score of those before it, and must never prefer a
// higher one, so that the best split of the first layers is part of a best split of all.
template <typename Extend>
Split BestSplit(int layers, int stages, const StageCosts& costs, double empty_score, const Extend& extend) {
  std::vector<Split> best(layers + 1);  // By the layers that the stages so far hold.
  best[0].score = empty_score;
  for (int stage = 0; stage < stages; ++stage) {
    const int last_end = layers - (stages - 1 - stage);
    std::vector<Split> next(layers + 1);
    for (int begin = stage; begin < last_end; ++begin) {
      if (best[begin].score == kInfinity) continue;
      for (int end = stage == stages - 1 ? layers : begin + 1; end <= last_end; ++end) {
        const double score = extend(best[begin].score, costs(stage, {begin, end}));
        if (score >= next[end].score) continue;
        next[end] = {score, best[begin].ranges};
        next[end].ranges.push_back({begin, end});
      }
    }
    best = std::move(next);
  }
  return best[layers];
}

}  // namespace

std::vector<LayerRange> BalanceStages(int layers, int stages, const StageCosts& costs, const CacheGoal& goal) {
  WINNOW_CHECK(stages >= 1 && stages <= layers);
  if (stages == 1) return {{0, layers}};

  const double largest = -BestSplit(layers, stages, costs, -kInfinity, [](double worst, const StageCost& cost) {
                            return std::max(worst, -cost.room);
                          }).score;
  const double kept = std::min(largest, std::max(goal.needed, std::min(goal.usable, CacheGoal::kKeptShare * largest)));

  const double slowest = BestSplit(layers, stages, costs, 0, [&](double worst, const StageCost& cost) {
                           return cost.room >= kept ? std::max(worst, cost.time) : kInfinity;
                         }).score;
  const auto add_square = [&](double sum, const StageCost& cost) {
    return cost.room >= kept && cost.time <= slowest ? sum + cost.time * cost.time : kInfinity;
  };
  return BestSplit(layers, stages, costs, 0, add_square).ranges;
}

std::vector<LayerRange> ParsePartition(std::string_view text, int layers, int stages) {
  std::vector<LayerRange> ranges;
  int64_t total = 0;
  for (size_t start = 0; start <= text.size();) {
    std::string_view part = text.substr(start, text.find(',', start) - start);
    start += part.size() + 1;
    while (part.starts_with(' ')) part.remove_prefix(1);
    while (part.ends_with(' ')) part.remove_suffix(1);
    int count = 0;
    if (std::from_chars(part.begin(), part.end(), count).ptr != part.end() || count < 1) {
      throw Error("VLLM_PP_LAYER_PARTITION must be positive numbers of layers, such as 40,38, but is '{}'.", text);
    }
    ranges.push_back({static_cast<int>(total), static_cast<int>(total + count)});
    total += count;
  }
  if (std::ssize(ranges) != stages) {
    throw Error("VLLM_PP_LAYER_PARTITION names {} stages, but --pipeline-parallel-size is {}.", ranges.size(), stages);
  }
  if (total != layers) {
    throw Error("VLLM_PP_LAYER_PARTITION adds up to {} layers, but the model has {}, not counting an MTP layer.", total,
                layers);
  }
  return ranges;
}

}  // namespace winnow
