// Tensor-parallel ranks that divide the KV cache.

#include <gtest/gtest.h>

#include <future>

#include "model/runner.h"
#include "support/files.h"
#include "support/rank_devices.h"

namespace winnow::test {
namespace {

class ContextParallel : public OnEachDevice {
 protected:
  static constexpr int kRanks = 4;
  static constexpr int kRows = 393;  // They reach past three times index_topk, so the ranks divide them too.

  static const ScoredCase& Text() {
    return *std::ranges::find_if(ScoredCases(), [](const auto& each) { return each.ids.size() > kRows; });
  }

  // The second stage is handed a selection, and the indexer needs several turns.
  static Scores ScoreOnRanks(int context_ranks, bool gathers) {
    const Checkpoint checkpoint(kTinyModel);
    const RankDevices ranks(GetParam(), kRanks);
    const std::vector<Device*>& devices = ranks.all();
    const Group group = ConnectGroup(devices, {.timeout = std::chrono::minutes(10),
                                               .subgroup_ranks = context_ranks,
                                               .shared_gpus = true,
                                               .fast_link_rate = 0});
    std::deque<Scorer> scorers;
    for (int rank = 0; rank < kRanks; ++rank) {
      const RunOptions run{.chunk = kRows,
                           .cuts = {3},
                           .score_bytes = 40'000,
                           .shard = {rank, kRanks, context_ranks},
                           .gathers = gathers};
      scorers.emplace_back(*devices[rank], checkpoint, Text().ids.size(), run, group[rank].get());
    }
    std::vector<std::future<Scores>> runs;
    runs.reserve(kRanks);
    for (Scorer& scorer : scorers)
      runs.push_back(std::async(std::launch::async, [&] { return scorer.Score(Text().ids, kRows); }));
    Scores first = runs[0].get();
    for (int rank = 1; rank < kRanks; ++rank) EXPECT_TRUE(runs[rank].get() == first) << "rank " << rank;
    return first;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(ContextParallel);

TEST_P(ContextParallel, RanksThatAttendToTheirOwnKeysMatchTheOracle) {
  for (const int context_ranks : {2, 4})
    ExpectWithinLimits(ScoreOnRanks(context_ranks, /*gathers=*/false), Text().expected);
}

TEST_P(ContextParallel, AGatheredCacheGivesTheBitsOfAWholeOne) {
  EXPECT_TRUE(ScoreOnRanks(2, /*gathers=*/true).target == ScoreOnRanks(1, /*gathers=*/false).target);
}

}  // namespace
}  // namespace winnow::test
