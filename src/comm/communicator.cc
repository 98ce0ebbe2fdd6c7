#include "comm/communicator.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "comm/groups.h"

namespace winnow {
namespace {

bool HasSubgroups(int ranks, int subgroup_ranks) { return subgroup_ranks > 1 && subgroup_ranks < ranks; }

// A subgroup has buffers of its own, since the LL protocol needs every rank in every exchange.
class NestedCommunicator final : public Communicator {
 public:
  // `subgroups` has every rank's end.
  NestedCommunicator(std::unique_ptr<Communicator> whole, std::shared_ptr<const Group> subgroups, size_t rank)
      : subgroups_(std::move(subgroups)), whole_(std::move(whole)), rank_(rank) {}

  void Run(const AllReduceOp& op) override { whole_->Run(op); }
  void Run(const AllGatherOp& op) override { whole_->Run(op); }
  void Run(const BroadcastOp& op) override { whole_->Run(op); }
  void Run(const AllToAllOp& op) override { whole_->Run(op); }
  void Run(const CombineAttentionOp& op) override { whole_->Run(op); }
  Communicator& Subgroup() override { return *(*subgroups_)[rank_]; }
  bool UsesNccl() const override { return whole_->UsesNccl(); }
  bool HasFastLinks() const override { return whole_->HasFastLinks(); }

  void Abort() override {
    whole_->Abort();
    for (const auto& end : *subgroups_) end->Abort();
  }

  void ThrowIfBroken() const override {
    whole_->ThrowIfBroken();
    for (const auto& end : *subgroups_) end->ThrowIfBroken();
  }

 private:
  std::shared_ptr<const Group> subgroups_;
  std::unique_ptr<Communicator> whole_;
  size_t rank_;
};

}  // namespace

Group ConnectGroup(std::span<Device* const> devices, const GroupOptions& options) {
  WINNOW_CHECK(devices.size() > 1 && devices.size() <= kMaxGroupRanks && devices.size() % options.subgroup_ranks == 0);
  const auto connect = devices.front()->IsGpu() ? ConnectGpus : ConnectThreads;
  Group group = connect(devices, options);
  if (!HasSubgroups(static_cast<int>(devices.size()), options.subgroup_ranks)) return group;

  const auto subgroups = std::make_shared<Group>();
  for (size_t first = 0; first < devices.size(); first += options.subgroup_ranks) {
    std::ranges::move(connect(devices.subspan(first, options.subgroup_ranks), options), std::back_inserter(*subgroups));
  }
  for (size_t rank = 0; rank < group.size(); ++rank) {
    group[rank] = std::make_unique<NestedCommunicator>(std::move(group[rank]), subgroups, rank);
  }
  return group;
}

std::unique_ptr<Communicator> ConnectLoopback(Device& device, int ranks, int rank, int subgroup_ranks) {
  WINNOW_CHECK(ranks <= kMaxGroupRanks);
  const auto loop_back = device.IsGpu() ? LoopBackGpu : LoopBackThread;
  if (!HasSubgroups(ranks, subgroup_ranks)) return loop_back(device, ranks, rank);
  const auto subgroup = std::make_shared<Group>();
  subgroup->push_back(loop_back(device, subgroup_ranks, rank % subgroup_ranks));
  return std::make_unique<NestedCommunicator>(loop_back(device, ranks, rank), subgroup, 0);
}

size_t CommunicatorBytes(const DeviceSpec& device, int ranks, int subgroup_ranks, bool shared_gpus) {
  constexpr size_t kNcclBytes = size_t{512} << 20;
  if (ranks == 1 || !device.IsGpu()) return 0;
  const auto bytes = [&](int size) {
    return LlBufferBytes(size) + kLlLanes * sizeof(uint32_t) + (NcclAccepts(shared_gpus) ? kNcclBytes : 0);
  };
  return bytes(ranks) + (HasSubgroups(ranks, subgroup_ranks) ? bytes(subgroup_ranks) : 0);
}

bool NcclAccepts(bool shared_gpus) { return !shared_gpus || Variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1"; }

Error RankTimeout(int rank, std::chrono::duration<double> timeout) {
  return Error("tensor-parallel rank {} has not answered for {} s", rank, timeout.count());
}

}  // namespace winnow
