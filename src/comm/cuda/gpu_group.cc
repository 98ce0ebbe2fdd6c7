// GPUs exchange small arrays through mailboxes, in one another's memory or else in the host's. NCCL makes large sums.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/stall_timer.h"
#include "comm/channel.h"
#include "comm/cuda/custom_all_reduce.h"
#include "comm/cuda/nccl.h"
#include "comm/groups.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow {
namespace {

using cuda::Post;
using cuda::SelectQueue;

// Up to so many rows, latency counts for more than the bytes that a ring would save.
constexpr int kRowsThroughPeers = 32;
constexpr int kRowsThroughHost = 8;
// On a shared GPU, the blocks that wait must leave room for the kernels that they wait for.
constexpr int kSharedLanes = 1024;
constexpr std::chrono::seconds kCheckTimeout{5};

// What the ranks of a group share.
struct Wiring {
  Wiring(bool shared, int rows) : shared_gpus(shared), mailed_rows(rows) {}

  std::vector<Buffer> memory;
  Watch* watch = nullptr;
  std::chrono::duration<double> timeout{};
  bool shared_gpus;
  std::unique_ptr<cuda::Nccl> nccl;
  int mailed_rows;  // The most in a sum that does not take NCCL, if there is NCCL.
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
  ~Wiring() {
    if (watch != nullptr) std::atomic_ref(watch->state) = Watch::kAborted;
  }
};

class GpuCommunicator final : public Communicator {
 public:
  GpuCommunicator(Device& device, const Post& post, std::shared_ptr<Wiring> wiring)
      : device_(device), post_(post), wiring_(std::move(wiring)) {}

  void Run(const AllReduceOp& op) override {
    if (op.rows <= wiring_->mailed_rows) return Mail(op);
    cuda::Queue& queue = SelectQueue(device_);
    if (wiring_->nccl) {
      wiring_->nccl->Sum(post_.rank, op.partial, static_cast<size_t>(op.rows) * op.out.normed.width, queue.stream());
      queue.Fence();
    }
    // What is left to do is what a layer does with its shared expert's output.
    LaunchMix(queue, {.rows = op.rows, .shared = true, .hidden = op.out, .next_norm = op.next_norm, .add = op.add},
              op.partial);
  }

  void Run(const AllGatherOp& op) override { Mail(op); }

  bool UsesNccl() const override { return wiring_->nccl != nullptr; }

  void Abort() override {
    int32_t waiting = Watch::kWaiting;
    std::atomic_ref(wiring_->watch->state).compare_exchange_strong(waiting, Watch::kAborted);
    if (wiring_->nccl) wiring_->nccl->Abort();
  }

  void ThrowIfBroken() const override {
    const int32_t state = std::atomic_ref(wiring_->watch->state);
    if (state == Watch::kAborted) throw Closed();
    if (state != Watch::kWaiting) throw RankTimeout(state, wiring_->timeout);
  }

 private:
  template <typename Op>
  void Mail(const Op& op) {
    cuda::Queue& queue = SelectQueue(device_);
    LaunchExchange(queue, post_, op);
    if (wiring_->shared_gpus) queue.Fence();  // An early successor could fill the GPU while this kernel waits.
  }

  Device& device_;
  Post post_;
  std::shared_ptr<Wiring> wiring_;
};

int GpuOf(Device& device) {
  SelectQueue(device);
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
Group Wire(std::span<Device* const> devices, int ranks, bool on_host, const std::shared_ptr<Wiring>& wiring) {
  wiring->StartWatch(*devices.front());
  wiring->SetTimeout(kCheckTimeout);
  std::vector<uint4*> boxes;
  for (Device* device : devices) boxes.push_back(wiring->Zeroed<uint4>(*device, MailboxBytes(ranks), on_host));

  Group group;
  for (int rank = 0; Device * device : devices) {
    Post post{.rank = rank,
              .ranks = ranks,
              .lanes = wiring->shared_gpus ? kSharedLanes : kMailLanes,
              .inbox = boxes[rank],
              .turns = wiring->Zeroed<uint32_t>(*device, kMailLanes * sizeof(uint32_t), /*on_host=*/false),
              .watch = wiring->watch};
    for (int peer = 0; peer < ranks; ++peer) {
      const bool exists = peer < std::ssize(devices);
      post.outboxes[peer] = boxes[exists ? peer : rank] + ptrdiff_t{exists ? rank : peer} * kMailLanes;
    }
    group.push_back(std::make_unique<GpuCommunicator>(*device, post, wiring));
    ++rank;
  }
  return group;
}

// Running both a small and a large sum also makes NCCL allocate now what it will need.
void AddNccl(std::span<Device* const> devices, std::span<const int> gpus, const Group& group, Wiring& wiring,
             int mailed_rows) {
  constexpr int kManyRows = 1024;
  const int before = std::exchange(wiring.mailed_rows, mailed_rows);
  try {
    wiring.nccl = std::make_unique<cuda::Nccl>(gpus);
    if (!SumsCorrectly(devices, group, mailed_rows + 1) || !SumsCorrectly(devices, group, kManyRows)) {
      throw Error("NCCL's sums are wrong");
    }
  } catch (const Error& error) {
    LogWarning("Tensor parallelism runs without NCCL, so large steps are slower: {}", error.what());
    wiring.nccl.reset();
    wiring.mailed_rows = before;
  }
}

}  // namespace

Group ConnectGpus(std::span<Device* const> devices, const GroupOptions& options) {
  std::vector<int> gpus;
  for (Device* device : devices) gpus.push_back(GpuOf(*device));
  const bool has_peers = options.peer_access && EnablePeerAccess(devices, gpus);

  for (const bool on_host : {false, true}) {
    if (!on_host && !has_peers) continue;
    const auto wiring = std::make_shared<Wiring>(options.shared_gpus, INT32_MAX);
    Group group = Wire(devices, static_cast<int>(devices.size()), on_host, wiring);
    const int rows = on_host ? kRowsThroughHost : kRowsThroughPeers;
    const char* where = on_host ? "host" : "peer";
    if (!SumsCorrectly(devices, group, rows)) {
      LogWarning("GPUs {} fail a test sum through {} memory", fmt::join(gpus, ", "), where);
      continue;
    }
    wiring->SetTimeout(options.timeout);
    if (!options.shared_gpus) AddNccl(devices, gpus, group, *wiring, options.fused ? rows : 0);
    LogInfo("GPUs {} exchange data through {} memory{}", fmt::join(gpus, ", "), where,
            wiring->nccl ? fmt::format(", and sum over {} rows with NCCL", wiring->mailed_rows) : "");
    return group;
  }
  throw Error("GPUs {} cannot exchange data, so tensor parallelism is impossible. Use -pp", fmt::join(gpus, ", "));
}

std::unique_ptr<Communicator> MirrorGpu(Device& device, int ranks) {
  const auto wiring = std::make_shared<Wiring>(/*shared=*/false, kRowsThroughPeers);
  return std::move(Wire(std::array{&device}, ranks, /*on_host=*/false, wiring).front());
}

}  // namespace winnow
