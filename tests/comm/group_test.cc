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
