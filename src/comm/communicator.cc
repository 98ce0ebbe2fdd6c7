#include "comm/communicator.h"

#include "base/environment.h"
#include "base/error.h"
#include "comm/groups.h"

namespace winnow {

Group ConnectGroup(std::span<Device* const> devices, const GroupOptions& options) {
  WINNOW_CHECK(devices.size() > 1 && devices.size() <= kMaxGroupRanks);
  return devices.front()->IsGpu() ? ConnectGpus(devices, options) : ConnectThreads(devices, options);
}

std::unique_ptr<Communicator> ConnectLoopback(Device& device, int ranks, int rank) {
  WINNOW_CHECK(ranks <= kMaxGroupRanks);
  return device.IsGpu() ? LoopBackGpu(device, ranks, rank) : LoopBackThread(device, ranks, rank);
}

size_t CommunicatorBytes(const DeviceSpec& device, int ranks, bool shared_gpus) {
  constexpr size_t kNcclBytes = size_t{512} << 20;
  if (ranks == 1 || !device.IsGpu()) return 0;
  return LlBufferBytes(ranks) + kLlLanes * sizeof(uint32_t) + (NcclAccepts(shared_gpus) ? kNcclBytes : 0);
}

bool NcclAccepts(bool shared_gpus) { return !shared_gpus || Variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1"; }

Error RankTimeout(int rank, std::chrono::duration<double> timeout) {
  return Error("tensor-parallel rank {} has not answered for {} s", rank, timeout.count());
}

}  // namespace winnow
