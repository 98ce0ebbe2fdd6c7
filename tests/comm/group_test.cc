// On a GPU, all ranks share that GPU.
#include <gmock/gmock.h>

#include <deque>
#include <future>

#include "base/channel.h"
#include "comm/groups.h"
#include "device/harness.h"

namespace winnow::test {
namespace {

constexpr int kWidth = 320;  // A row does not fill its last warp.

template <typename T>
std::vector<uint16_t> Bits(const std::vector<T>& values) {
  std::vector<uint16_t> bits(values.size());
  for (size_t i = 0; i < values.size(); ++i) bits[i] = values[i].bits;
  return bits;
}

std::vector<Bf16> RandomValues(size_t count, uint64_t key) {
  std::vector<Bf16> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = ToBf16(RandomNormal(key, i));
  return values;
}

struct SumArrays {
  SumArrays(Device& device, int rows, int rank)
      : partial(device, RandomValues(size_t{kWidth} * rows, 1 + rank)),
        residual(device, RandomValues(size_t{kWidth} * rows, 0)),
        normed(device, size_t{kWidth} * rows),
        squares(device, size_t{kWidth} / kNormTile * rows),
        norm(device, Floats(kWidth, 2)),
        op{rows, partial.data(), true, {residual.data(), {normed.data(), squares.data(), kWidth}}, norm.data()} {}

  Array<Bf16> partial, residual, normed;
  Array<float> squares, norm;
  AllReduceOp op;
};

class Groups : public OnEachDevice {
 protected:
  void Connect(int ranks, GroupOptions options = {}) {
    group_.clear();
    devices_.clear();
    for (int rank = 0; rank < ranks; ++rank) {
      DeviceOptions device = TestOptions(GetParam());
      device.threads = 1;
      if (rank == std::ssize(owned_)) owned_.push_back(OpenDevice(device));
      devices_.push_back(owned_[rank].get());
    }
    options.shared_gpus = true;
    group_ = ConnectGroup(devices_, options);
  }

  void OnEachRank(const std::function<void(int rank)>& work) {
    std::deque<std::future<void>> runs;
    for (int rank = 0; rank < std::ssize(devices_); ++rank) {
      runs.push_back(std::async(std::launch::async, [&, rank] {
        work(rank);
        devices_[rank]->Synchronize();
        group_[rank]->ThrowIfBroken();
      }));
    }
    for (std::future<void>& run : runs) run.get();
  }

  // Once directly, then twice from a graph.
  void ExpectExactSums(int rows) {
    std::deque<SumArrays> arrays;
    std::vector<std::unique_ptr<Graph>> graphs;
    Floats sums(size_t{kWidth} * rows);
    for (int rank = 0; Device * device : devices_) {
      const SumArrays& added = arrays.emplace_back(*device, rows, rank);
      for (size_t i = 0; const Bf16 term : added.partial.Read()) sums[i++] += ToFloat(term);
      graphs.push_back(device->Record([&] { group_[rank]->Run(added.op); }));
      ++rank;
    }
    std::vector<Bf16> residual = arrays[0].residual.Read();
    std::vector<Bf16> normed(residual.size());
    for (size_t i = 0; i < residual.size(); ++i) {
      for (int run = 0; run < 3; ++run) residual[i] = ToBf16(ToFloat(residual[i]) + sums[i]);
      normed[i] = ToBf16(2 * ToFloat(residual[i]));
    }

    OnEachRank([&](int rank) {
      group_[rank]->Run(arrays[rank].op);
      for (int run = 0; run < 2; ++run) graphs[rank]->Launch();
    });
    for (const SumArrays& rank : arrays) {
      EXPECT_TRUE(Bits(rank.residual.Read()) == Bits(residual)) << rows << " rows on " << arrays.size() << " ranks";
      EXPECT_TRUE(Bits(rank.normed.Read()) == Bits(normed));
      EXPECT_EQ(rank.squares.Read(), arrays[0].squares.Read());
    }
  }

  std::vector<std::unique_ptr<Device>> owned_;
  std::vector<Device*> devices_;
  Group group_;
};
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

// NCCL refuses ranks that share a GPU, so one rank is all that can try it here. Without the library it falls back.
TEST_P(Groups, OneGpuAllReducesThroughNccl) {
  if (GetParam() != DeviceKind::kCuda) GTEST_SKIP() << "NCCL is for GPUs";
  devices_ = {owned_.emplace_back(OpenTestDevice(GetParam())).get()};
  if (devices_.front()->Name().find("Emulated") != std::string::npos) GTEST_SKIP() << "NCCL needs a real GPU";
  group_ = ConnectGpus(devices_, {});
  ASSERT_TRUE(group_.front()->UsesNccl()) << "libnccl.so.2 is missing or has failed: see the warning above";
  for (const int rows : {1, 40}) ExpectExactSums(rows);
}

TEST_P(Groups, GatherOnlyTheWantedLines) {
  constexpr int kPart = 1501;
  constexpr int kWords = 2 * kPart + 76;
  Connect(3);
  for (const Ints& wanted : {Ints{1, 0, 1, 1}, Ints{0, 0, 0, 0}, Ints{0, 1, 0, 0}}) {
    const auto lines_on = [&](int rank, bool gathered) {
      Ints words(wanted.size() * kWords, -1);
      for (int i = 0; i < std::ssize(words); ++i) {
        if (i % kWords / kPart == rank || (gathered && wanted[i / kWords] != 0)) words[i] = i;
      }
      return words;
    };
    std::deque<Array<int32_t>> lines;
    std::deque<Array<int32_t>> flags;
    for (int rank = 0; Device * device : devices_) {
      lines.emplace_back(*device, lines_on(rank++, false));
      flags.emplace_back(*device, wanted);
    }
    OnEachRank(
        [&](int rank) { group_[rank]->Run(AllGatherOp{4, lines[rank].data(), kWords, kPart, flags[rank].data()}); });
    for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE(lines[rank].Read() == lines_on(rank, true)) << "rank " << rank;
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
  EXPECT_TRUE(AllReducesCorrectly(devices_, group_, 3));
  group_.clear();
  for (Device* device : devices_) group_.push_back(ConnectLoopback(*device, 2));
  EXPECT_FALSE(AllReducesCorrectly(devices_, group_, 3));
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
