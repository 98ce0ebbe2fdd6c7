#include <cmath>

#include "base/error.h"
#include "comm/group_fixture.h"
#include "comm/group_tester.h"

namespace winnow::test {
namespace {

class Groups : public GroupTest {};
WINNOW_TEST_ON_EACH_DEVICE(Groups);

TEST_P(Groups, SumInOrderOfRank) {
  for (const int ranks : {2, 3, kMaxGroupRanks}) {
    Connect(ranks);
    for (const int rows : {1, 40, 5}) ExpectExactSums(rows);
  }
}

TEST_P(Groups, SumWithoutPeerAccess) {
  Connect(4, {.peer_access = false});
  for (const int rows : {1, 40}) ExpectExactSums(rows);
}

TEST_P(Groups, GatherOnlyTheWantedLines) {
  Connect(3);
  for (const Ints& wanted : {Ints{1, 0, 1, 1}, Ints{0, 0, 0, 0}, Ints{0, 1, 0, 0}}) ExpectGathered(wanted);
}

TEST_P(Groups, GatherInSubgroupsBetweenSumsOfAll) {
  for (const int subgroup_ranks : {2, 4}) {
    Connect(4, {.subgroup_ranks = subgroup_ranks});
    for (const bool in_place : {true, false}) {
      ExpectWholePartsGathered(3, 2304, in_place);
      ExpectExactSums(1);
    }
  }
}

// Denominators far beyond a float's range, a rank without keys, a head without any, and a NaN.
TEST_P(Groups, CombineTheirAttention) {
  constexpr int kRows = 3;
  constexpr int kHeads = 5;
  for (const int ranks : {2, 3, kMaxGroupRanks}) {
    Connect(ranks);
    const int queries = kRows * ranks * kHeads;
    std::vector<std::vector<Bf16>> sums;
    std::vector<Floats> log_totals(ranks, Floats(queries));
    std::deque<Array<Bf16>> sum_arrays;
    std::deque<Array<float>> total_arrays;
    std::deque<Array<Bf16>> out;
    for (int rank = 0; rank < ranks; ++rank) {
      sums.push_back(RandomValues(size_t{kLatentDim} * queries, rank));
      for (int i = 0; i < queries; ++i) {
        log_totals[rank][i] = static_cast<float>(300 * (i % 3 - 1)) + 2 * RandomNormal(100 + rank, i);
        if (i == 1 || i % 7 == rank + 2) log_totals[rank][i] = -INFINITY;
      }
      if (rank == 1) log_totals[rank][queries - 1] = NAN;
      sum_arrays.emplace_back(*devices_[rank], sums.back());
      total_arrays.emplace_back(*devices_[rank], log_totals[rank]);
      out.emplace_back(*devices_[rank], size_t{kRows} * kHeads * kLatentDim);
    }
    RunFromGraphs([&](int rank) {
      group_[rank]->Run(
          CombineAttentionOp{kRows, kHeads, sum_arrays[rank].data(), total_arrays[rank].data(), out[rank].data()});
    });

    for (int rank = 0; rank < ranks; ++rank) {
      int wrong = 0;
      for (int i = 0; const Bf16 actual : out[rank].Read()) {
        const int head = i / kLatentDim;
        const int query = (head / kHeads * ranks + rank) * kHeads + head % kHeads;
        double sum = 0;
        double total = 0;
        for (int peer = 0; peer < ranks; ++peer) {
          const double weight = std::exp2(double{log_totals[peer][query]});
          sum += weight * ToFloat(sums[peer][query * kLatentDim + i % kLatentDim]);
          total += weight;
        }
        const double expected = total == 0 ? 0 : sum / total;
        const bool is_rounding = std::abs(ToFloat(actual) - expected) <= 0x1p-8 * std::abs(expected) + 1e-5;
        wrong += (std::isnan(expected) ? std::isnan(ToFloat(actual)) : is_rounding) ? 0 : 1;
        ++i;
      }
      EXPECT_EQ(wrong, 0) << "rank " << rank << " of " << ranks;
    }
  }
}

TEST_P(Groups, AbortingOneEndsTheWaitsOfItsSubgroups) {
  Connect(4, {.timeout = std::chrono::hours(1), .subgroup_ranks = 2});
  const SumArrays arrays(*devices_[3], 1, 0);
  const auto work = [&](int rank) {
    if (rank == 0) group_[0]->Abort();
    if (rank == 3) group_[3]->Subgroup().Run(arrays.op);
  };
  EXPECT_THROW(OnEachRank(work), Closed);
}

TEST_P(Groups, BroadcastTheFirstRanksWords) {
  for (const int ranks : {2, 3, kMaxGroupRanks}) {
    Connect(ranks);
    for (const int words : {1, 777, 20'001}) ExpectBroadcast(words);
  }
}

TEST_P(Groups, TradeTheirParts) {
  for (const int ranks : {2, 3, kMaxGroupRanks}) {
    Connect(ranks);
    for (const int part : {4, 9'004}) ExpectAllToAll(part);
  }
}

TEST_P(Groups, NameTheRankThatDoesNotAnswer) {
  Connect(3, {.timeout = std::chrono::milliseconds(500)});
  const SumArrays first(*devices_[0], 1, 0);
  const SumArrays last(*devices_[2], 1, 2);
  const auto without_rank_1 = [&](int rank) {
    for (int run = 0; run < 3 && rank != 1; ++run) group_[rank]->Run((rank == 0 ? first : last).op);
  };
  EXPECT_THAT([&] { OnEachRank(without_rank_1); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("rank 1 has not answered")));
}

TEST_P(Groups, StopWaitingWhenAborted) {
  Connect(2, {.timeout = std::chrono::hours(1)});
  const SumArrays arrays(*devices_[0], 40, 0);
  EXPECT_THROW(OnEachRank([&](int rank) { rank == 0 ? group_[0]->Run(arrays.op) : group_[1]->Abort(); }), Closed);
}

TEST_P(Groups, FailTheirCheckIfTheDataIsNotThePeers) {
  Connect(2);
  GroupTester tester(devices_, {}, 3);
  for (const Collective collective :
       {Collective::kAllReduce, Collective::kAllGather, Collective::kBroadcast, Collective::kAllToAll}) {
    EXPECT_GT(tester.Run(group_, collective, 3), 0);
    Group mirrors;
    for (Device* device : devices_) mirrors.push_back(ConnectLoopback(*device, 2));
    EXPECT_THAT([&] { tester.Run(mirrors, collective, 3); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("wrong values")));
  }
}

TEST_P(Groups, ALoopbackSendsBackTheRanksOwnData) {
  const std::unique_ptr<Device> device = OpenTestDevice(GetParam());
  const std::unique_ptr<Communicator> loopback = ConnectLoopback(*device, 4);
  SumArrays arrays(*device, 3, 0);
  arrays.op.add = false;
  loopback->Run(arrays.op);
  std::vector<Bf16> expected = arrays.partial.Read();
  for (Bf16& value : expected) value = ToBf16(4 * ToFloat(value));
  EXPECT_EQ(Bits(arrays.residual.Read()), Bits(expected));

  const Array line(*device, Ints{7, 8, 0, 0, 0, 0, 0});
  loopback->Run(AllGatherOp{1, line.data(), 7, 2});
  EXPECT_EQ(line.Read(), (Ints{7, 8, 7, 8, 7, 8, 7}));
}

}  // namespace
}  // namespace winnow::test
