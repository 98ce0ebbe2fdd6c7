// Tensor-parallel ranks that divide a large pass's indexer and attention by rows.

#include <gtest/gtest.h>

#include <future>

#include "model/runner.h"
#include "support/files.h"
#include "support/rank_devices.h"

namespace winnow::test {
namespace {

// Says what it is told of its links, and counts the bytes that all-to-alls send.
class Links final : public Communicator {
 public:
  Links(Communicator& real, int ranks) : real_(real), ranks_(ranks) {}

  void Run(const AllReduceOp& op) override { real_.Run(op); }
  void Run(const AllGatherOp& op) override { real_.Run(op); }
  void Run(const BroadcastOp& op) override { real_.Run(op); }
  void Run(const AllToAllOp& op) override {
    sent += sizeof(Bf16) * op.part * (ranks_ - 1);
    real_.Run(op);
  }
  void Run(const CombineAttentionOp& op) override { real_.Run(op); }
  bool HasFastLinks() const override { return fast; }
  void Abort() override { real_.Abort(); }
  void ThrowIfBroken() const override { real_.ThrowIfBroken(); }

  bool fast = false;
  size_t sent = 0;

 private:
  Communicator& real_;
  int ranks_;
};

class DividedRows : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(DividedRows);

// The last rank's share is short, and the indexer needs several turns.
TEST_P(DividedRows, GiveWhatRanksGiveThatRepeatTheWork) {
  constexpr int kRanks = 4;
  constexpr int kRows = 4 * 100 - 7;
  const ScoredCase& text =
      *std::ranges::find_if(ScoredCases(), [](const auto& each) { return each.ids.size() > kRows; });
  const std::vector<int32_t>& ids = text.ids;
  const Checkpoint checkpoint(kTinyModel);

  const RankDevices ranks(GetParam(), kRanks);
  const std::vector<Device*>& devices = ranks.all();
  const Group group = ConnectGroup(devices, {.timeout = std::chrono::minutes(10), .shared_gpus = true});
  std::deque<Links> links;
  std::deque<Scorer> scorers;
  for (int rank = 0; rank < kRanks; ++rank) {
    const RunOptions run{.chunk = kRows, .score_bytes = 40'000, .shard = {rank, kRanks}};
    scorers.emplace_back(*devices[rank], checkpoint, ids.size(), run, &links.emplace_back(*group[rank], kRanks));
  }
  const auto score = [&](bool fast) {
    std::vector<std::future<Scores>> runs;
    runs.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      links[rank].fast = fast;
      runs.push_back(std::async(std::launch::async, [&, rank] { return scorers[rank].Score(ids, kRows); }));
    }
    Scores first = runs[0].get();
    for (int rank = 1; rank < kRanks; ++rank) EXPECT_TRUE(runs[rank].get() == first) << "rank " << rank;
    return first;
  };

  // In this order, so that no whole selection is left over from the other.
  const Scores divided = score(true);
  const size_t layers = checkpoint.config().LayerCount() + kDraftSteps;
  const size_t row_bytes = sizeof(Bf16) * checkpoint.config().heads / kRanks * (kKeyDim + kLatentDim);
  EXPECT_EQ(links[0].sent, layers * (kRanks - 1) * (100 + 80) * row_bytes) << "for passes of 393 and 306 rows";
  links[0].sent = 0;
  const Scores repeated = score(false);
  EXPECT_EQ(links[0].sent, 0);
  if (GetParam() == DeviceKind::kCpu) {
    EXPECT_TRUE(divided == repeated);
  } else {
    ExpectWithinLimits(divided, text.expected);
    ExpectWithinLimits(repeated, text.expected);
  }
}

}  // namespace
}  // namespace winnow::test
