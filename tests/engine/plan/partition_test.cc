#include "engine/plan/partition.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>
#include <tuple>

#include "base/error.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Verdict {
  double room = 1e9;
  double slowest = 0;
  double squares = 0;
};

Verdict Accept(const std::vector<LayerRange>& split, const StageCosts& costs) {
  Verdict verdict;
  for (int stage = 0; stage < std::ssize(split); ++stage) {
    const StageCost cost = costs(stage, split[stage]);
    verdict = {std::min(verdict.room, cost.room), std::max(verdict.slowest, cost.time),
               verdict.squares + cost.time * cost.time};
  }
  return verdict;
}

// Bit i of a mask cuts after layer i.
std::vector<Verdict> JudgeEverySplit(int layers, int stages, const StageCosts& costs) {
  std::vector<Verdict> verdicts;
  for (unsigned mask = 1U << (layers - 1); mask < 1U << layers; ++mask) {
    if (std::popcount(mask) != stages) continue;
    std::vector<LayerRange> split;
    for (int layer = 0; layer < layers; ++layer) {
      if ((mask >> layer & 1) != 0) split.push_back({split.empty() ? 0 : split.back().end, layer + 1});
    }
    verdicts.push_back(Accept(split, costs));
  }
  return verdicts;
}

TEST(Partition, IsTheBestOfAllSplits) {
  int traded = 0;
  int too_small = 0;
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
    const int layers = draw(1, 10);
    const int stages = draw(1, std::min(layers, 5));
    std::vector<int> bytes(layers), times(layers), budgets(stages);
    for (int& value : bytes) value = draw(50, 300);
    for (int& value : times) value = draw(1, 9);
    for (int& value : budgets) value = draw(150, 450) * layers / stages;
    const StageCosts costs = [&](int stage, LayerRange range) {
      int spare = budgets[stage];
      int time = 0;
      for (int layer = range.begin; layer < range.end; ++layer) spare -= bytes[layer], time += times[layer];
      const int room = spare < 0 ? spare : spare / (range.end - range.begin);
      return StageCost{1.0 * room, 1.0 * time};
    };
    const double needed = draw(1, 80);
    const CacheGoal goal{.needed = needed, .usable = needed * draw(1, 3)};

    const std::vector<LayerRange> split = BalanceStages(layers, stages, costs, goal);
    ASSERT_EQ(split.size(), stages);
    int end = 0;
    for (const LayerRange& range : split) {
      EXPECT_EQ(range.begin, end);
      EXPECT_GT(range.end, range.begin);
      end = range.end;
    }
    EXPECT_EQ(end, layers);

    std::vector<Verdict> all = JudgeEverySplit(layers, stages, costs);
    const double largest = std::ranges::max(all, {}, &Verdict::room).room;
    const auto acceptable = [&](const Verdict& v) {
      if (largest < goal.needed) return v.room == largest;
      return v.room >= goal.needed && (v.room >= goal.usable || 4 * v.room >= 3 * largest);
    };
    std::erase_if(all, std::not_fn(acceptable));
    const Verdict best = std::ranges::min(all, {}, [](const Verdict& v) { return std::tuple(v.slowest, v.squares); });
    const Verdict chosen = Accept(split, costs);
    EXPECT_TRUE(acceptable(chosen));
    EXPECT_EQ(chosen.slowest, best.slowest);
    EXPECT_EQ(chosen.squares, best.squares);
    traded += chosen.room < largest ? 1 : 0;
    too_small += largest < goal.needed ? 1 : 0;
  }
  EXPECT_GT(traded, 20);
  EXPECT_GT(too_small, 20);
}

TEST(Partition, ReadsVllmsVariable) {
  EXPECT_THAT(ParsePartition("40, 1,37", 78, 3),
              testing::ElementsAre(testing::FieldsAre(0, 40), testing::FieldsAre(40, 41), testing::FieldsAre(41, 78)));
  const auto refused = [](const char* text, const char* words) {
    EXPECT_THAT([&] { ParsePartition(text, 78, 2); }, ThrowsMessage<Error>(HasSubstr(words))) << text;
  };
  for (const char* text : {"78,", ",78", "78,0", "79,-1", "39;39", "39,39x", "99999999999,1"}) {
    refused(text, "must be positive numbers");
  }
  refused("26,26,26", "names 3 stages, but --pipeline-parallel-size is 2");
  refused("40,39", "adds up to 79 layers, but the model has 78");
  refused("2147483647,2147483647", "adds up to 4294967294");
}

}  // namespace
}  // namespace winnow::test
