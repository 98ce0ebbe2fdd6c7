#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "model/stage.h"

// How a model's layers are split among the stages of a pipeline. Every stage gets at least one.
namespace winnow {

// Of one stage, if it held some layers.
struct StageCost {
  double room = 0;  // Cache pages that would fit beside them. If nothing would, the bytes too many, negated.
  double time = 0;  // In any unit.
};
using StageCosts = std::function<StageCost(int stage, LayerRange layers)>;

// All stages have the same pages, so a split's cache is the least room of any of them.
struct CacheGoal {
  static constexpr double kKeptShare = 0.75;  // Of the largest cache. The rest may be given up for speed.

  double needed = 0;  // Pages.
  double usable = 0;  // More are worth nothing.
};

// Of the splits that keep enough of the largest possible cache, the one whose slowest stage is fastest, and of those
// the most even. If no split has the pages that are needed, it is one that comes closest.
std::vector<LayerRange> BalanceStages(int layers, int stages, const StageCosts& costs, const CacheGoal& goal);

// From the value of VLLM_PP_LAYER_PARTITION, such as "40,38". Throws Error unless it gives out every layer.
std::vector<LayerRange> ParsePartition(std::string_view text, int layers, int stages);

}  // namespace winnow
