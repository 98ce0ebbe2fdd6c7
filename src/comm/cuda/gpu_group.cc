// GPUs exchange small arrays through LL buffers, in one another's memory or else in the host's. NCCL makes large
// all-reduces.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>
#include <utility>

#include "base/channel.h"
#include "base/log.h"
#include "base/stall_timer.h"
#include "comm/cuda/custom_all_reduce.h"
#include "comm/cuda/nccl.h"
#include "comm/groups.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow {
namespace {

using cuda::LlBuffers;
using cuda::SelectStream;

// Up to so many rows, latency counts for more than the bytes that a ring would save.
constexpr int kRowsThroughPeers = 32;
constexpr int kRowsThroughHost = 8;
// On a shared GPU, the blocks that wait must leave room for the kernels that they wait for.
constexpr int kSharedLanes = 1024;
constexpr std::chrono::seconds kCheckTimeout{5};

// What the ranks of a group share.
struct GroupState {
  GroupState(bool shared, int rows) : shared_gpus(shared), custom_rows(rows) {}

  std::vector<Buffer> memory;
  Watch* watch = nullptr;
  std::chrono::duration<double> timeout{};
  bool shared_gpus;
  std::unique_ptr<cuda::Nccl> nccl;
  int custom_rows;  // The most in an all-reduce that does not take NCCL, if there is NCCL.
  std::jthread timekeeper;

  template <typename T>
  T* Zeroed(Device& device, size_t bytes, bool on_host) {
    std::byte* const start = memory.emplace_back(on_host ? device.AllocatePinned(bytes) : device.Allocate(bytes)).get();
    on_host ? static_cast<void>(std::fill_n(start, bytes, std::byte{})) : device.Fill(start, 0, bytes);
    device.Synchronize();
    return reinterpret_cast<T*>(start);
  }

  void SetTimeout(std::chrono::duration<double> limit) {
    timeout = limit;
    watch->timeout_ns = duration_cast<std::chrono::nanoseconds>(limit).count();
    watch->state = Watch::kWaiting;
  }

  void StartWatch(Device& device) {
    watch = Zeroed<Watch>(device, sizeof(Watch), /*on_host=*/true);
    timekeeper = std::jthread([now = std::atomic_ref(watch->now_ns)](const std::stop_token& stop) {
      for (StallTimer timer; !stop.stop_requested(); std::this_thread::sleep_for(StallTimer::kPollPeriod)) {
        now = duration_cast<std::chrono::nanoseconds>(timer.Elapsed()).count();
      }
    });
  }

  // A kernel that still waits would wait for ever without the timekeeper, and so would freeing its memory.
  ~GroupState() {
    if (watch != nullptr) std::atomic_ref(watch->state) = Watch::kAborted;
  }
};

class GpuCommunicator final : public Communicator {
 public:
  GpuCommunicator(Device& device, const LlBuffers& buffers, std::shared_ptr<GroupState> group_state)
      : device_(device), buffers_(buffers), group_state_(std::move(group_state)) {}

  void Run(const AllReduceOp& op) override {
    if (op.rows <= group_state_->custom_rows) return RunCustom(op);
    cuda::Stream& stream = SelectStream(device_);
    if (group_state_->nccl) {
      group_state_->nccl->AllReduce(buffers_.rank, op.partial, static_cast<size_t>(op.rows) * op.out.normed.width,
                                    stream.handle());
      stream.Fence();
    }
    // What is left to do is what a layer does with its shared expert's output.
    LaunchMoeCombine(stream,
                     {.rows = op.rows, .shared = true, .hidden = op.out, .next_norm = op.next_norm, .add = op.add},
                     op.partial);
  }

  void Run(const AllGatherOp& op) override { RunCustom(op); }

  bool UsesNccl() const override { return group_state_->nccl != nullptr; }

  void Abort() override {
    int32_t waiting = Watch::kWaiting;
    std::atomic_ref(group_state_->watch->state).compare_exchange_strong(waiting, Watch::kAborted);
    if (group_state_->nccl) group_state_->nccl->Abort();
  }

  void ThrowIfBroken() const override {
    const int32_t state = std::atomic_ref(group_state_->watch->state);
    if (state == Watch::kAborted) throw Closed();
    if (state != Watch::kWaiting) throw RankTimeout(state, group_state_->timeout);
  }

 private:
  template <typename Op>
  void RunCustom(const Op& op) {
    cuda::Stream& stream = SelectStream(device_);
    LaunchCustomCollective(stream, buffers_, op);
    if (group_state_->shared_gpus) stream.Fence();  // An early successor could fill the GPU while this kernel waits.
  }

  Device& device_;
  LlBuffers buffers_;
  std::shared_ptr<GroupState> group_state_;
};

int GpuOf(Device& device) {
  SelectStream(device);
  int gpu = 0;
  cuda::Check(cudaGetDevice(&gpu), "asking for the GPU");
  return gpu;
}

bool EnablePeerAccess(std::span<Device* const> devices, std::span<const int> gpus) {
  for (Device* device : devices) {
    const int own = GpuOf(*device);
    for (const int peer : gpus) {
      const cudaError_t status = peer == own ? cudaSuccess : cudaDeviceEnablePeerAccess(peer, 0);
      cudaGetLastError();  // Clears it.
      if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) return false;
    }
  }
  return true;
}

// With fewer devices than ranks, the packets for the others come straight back.
Group Connect(std::span<Device* const> devices, int ranks, bool on_host,
              const std::shared_ptr<GroupState>& group_state) {
  group_state->StartWatch(*devices.front());
  group_state->SetTimeout(kCheckTimeout);
  std::vector<uint4*> ll_buffers;
  for (Device* device : devices)
    ll_buffers.push_back(group_state->Zeroed<uint4>(*device, LlBufferBytes(ranks), on_host));

  Group group;
  for (int rank = 0; Device * device : devices) {
    LlBuffers buffers{.rank = rank,
                      .ranks = ranks,
                      .lanes = group_state->shared_gpus ? kSharedLanes : kLlLanes,
                      .receive_buffer = ll_buffers[rank],
                      .epochs = group_state->Zeroed<uint32_t>(*device, kLlLanes * sizeof(uint32_t), /*on_host=*/false),
                      .watch = group_state->watch};
    for (int peer = 0; peer < ranks; ++peer) {
      const bool exists = peer < std::ssize(devices);
      buffers.send_buffers[peer] = ll_buffers[exists ? peer : rank] + ptrdiff_t{exists ? rank : peer} * kLlLanes;
    }
    group.push_back(std::make_unique<GpuCommunicator>(*device, buffers, group_state));
    ++rank;
  }
  return group;
}

// Running both a small and a large all-reduce also makes NCCL allocate now what it will need.
void AddNccl(std::span<Device* const> devices, std::span<const int> gpus, const Group& group, GroupState& group_state,
             int custom_rows) {
  constexpr int kManyRows = 1024;
  const int before = std::exchange(group_state.custom_rows, custom_rows);
  try {
    group_state.nccl = std::make_unique<cuda::Nccl>(gpus);
    if (!AllReducesCorrectly(devices, group, custom_rows + 1) || !AllReducesCorrectly(devices, group, kManyRows)) {
      throw Error("NCCL's all-reduce is wrong");
    }
  } catch (const Error& error) {
    LogWarning("Tensor parallelism runs without NCCL, so large steps are slower: {}", error.what());
    group_state.nccl.reset();
    group_state.custom_rows = before;
  }
}

}  // namespace

Group ConnectGpus(std::span<Device* const> devices, const GroupOptions& options) {
  std::vector<int> gpus;
  for (Device* device : devices) gpus.push_back(GpuOf(*device));
  const bool has_peers = options.peer_access && EnablePeerAccess(devices, gpus);

  for (const bool on_host : {false, true}) {
    if (!on_host && !has_peers) continue;
    const auto group_state = std::make_shared<GroupState>(options.shared_gpus, INT32_MAX);
    Group group = Connect(devices, static_cast<int>(devices.size()), on_host, group_state);
    const int rows = on_host ? kRowsThroughHost : kRowsThroughPeers;
    const char* where = on_host ? "host" : "peer";
    if (!AllReducesCorrectly(devices, group, rows)) {
      LogWarning("GPUs {} fail a test all-reduce through {} memory", fmt::join(gpus, ", "), where);
      continue;
    }
    group_state->SetTimeout(options.timeout);
    if (!options.shared_gpus) AddNccl(devices, gpus, group, *group_state, options.fused ? rows : 0);
    LogInfo("GPUs {} exchange data through {} memory{}", fmt::join(gpus, ", "), where,
            group_state->nccl ? fmt::format(", and all-reduce over {} rows with NCCL", group_state->custom_rows) : "");
    return group;
  }
  throw Error("GPUs {} cannot exchange data, so tensor parallelism is impossible. Use -pp", fmt::join(gpus, ", "));
}

std::unique_ptr<Communicator> LoopBackGpu(Device& device, int ranks) {
  const auto group_state = std::make_shared<GroupState>(/*shared=*/false, kRowsThroughPeers);
  return std::move(Connect(std::array{&device}, ranks, /*on_host=*/false, group_state).front());
}

}  // namespace winnow
