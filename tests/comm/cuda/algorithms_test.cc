// Each way for GPUs to exchange data, whether or not this machine would choose it.
#include "comm/cuda/gpu_communicator.h"
#include "comm/gpu_links.h"
#include "comm/group_fixture.h"
#include "support/nccl.h"

namespace winnow::test {
namespace {

using cuda::LlMemory;

class Algorithms : public GroupTest {
 protected:
  void Make(const GroupOptions& options, LlMemory memory, bool with_nccl, const cuda::Crossovers& crossovers) {
    ASSERT_EQ(CheckPeerAccess(devices_, options), PeerAccess::kWorks);
    cuda::GpuGroup made = MakeGpuGroup(devices_, options, memory, with_nccl);
    *made.crossovers = crossovers;
    group_ = std::move(made.ranks);
  }
};
INSTANTIATE_TEST_SUITE_P(, Algorithms, testing::Values(DeviceKind::kCuda), DeviceName);

TEST_P(Algorithms, OneShotAndTwoShotGiveTheSameBits) {
  for (const size_t two_shot_from : {size_t{0}, cuda::Crossovers::kNever}) {
    for (const auto& [ranks, memory] :
         {std::pair{2, LlMemory::kPeer}, {3, LlMemory::kHost}, {kMaxGroupRanks, LlMemory::kPeer}}) {
      Make(Open(ranks), memory, /*with_nccl=*/false, {.two_shot_all_reduce = two_shot_from});
      for (const int rows : {1, 37, kMaxExactRows + 1}) ExpectExactSums(rows);
    }
  }
}

class ThroughNccl : public Algorithms {
 protected:
  void SetUp() override {
    Algorithms::SetUp();
    if (IsSkipped() || HasFailure()) return;
    const GroupOptions options = Open(2, {.timeout = std::chrono::hours(1)});
    if (!nccl_.emplace().is_possible() && options.shared_gpus) GTEST_SKIP() << NcclOnOneGpu::kNeed;
    Make(options, LlMemory::kPeer, /*with_nccl=*/true,
         {.nccl_all_gather = 0, .nccl_broadcast = 0, .nccl_all_to_all = 0});
  }

  std::optional<NcclOnOneGpu> nccl_;
};
INSTANTIATE_TEST_SUITE_P(, ThroughNccl, testing::Values(DeviceKind::kCuda), DeviceName);

TEST_P(ThroughNccl, OnlyLargeSumsAreRoundedToBf16) {
  ExpectExactSums(kMaxExactRows);
  ExpectExactSums(kMaxExactRows + 1, /*in_bf16=*/true);
}

TEST_P(ThroughNccl, GathersBroadcastsAndTrades) {
  ExpectGathered();
  ExpectGathered({0, 1, 0, 0});
  for (const int lines : {1, 3}) {
    for (const bool in_place : {true, false}) ExpectWholePartsGathered(lines, 2304, in_place);
  }
  ExpectBroadcast(20'001);
  ExpectAllToAll(9'004);
}

TEST_P(ThroughNccl, AnAbortEndsTheWaitForAnAbsentRank) {
  const SumArrays arrays(*devices_[0], kMaxExactRows + 1, 0);
  group_[0]->Run(arrays.op);
  group_[1]->Abort();
  devices_[0]->Synchronize();
  EXPECT_THROW(group_[0]->ThrowIfBroken(), Closed);
}

}  // namespace
}  // namespace winnow::test
