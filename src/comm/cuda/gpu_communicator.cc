#include "comm/cuda/gpu_communicator.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "base/channel.h"
#include "base/stall_timer.h"
#include "comm/cuda/custom_all_reduce.h"
#include "comm/cuda/nccl.h"
#include "comm/groups.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow {
namespace cuda {
namespace {

// On a shared GPU, the blocks that wait must leave room for the kernels that they wait for.
constexpr int kSharedLanes = 1024;
constexpr size_t kWordBytes = 4;
constexpr size_t kStagingBytes = size_t{8} << 20;

// What the ranks of a group share.
struct GroupState {
  GroupState(Device& device, const GroupOptions& its_options)
      : options(its_options), watch(Zeroed<Watch>(device, sizeof(Watch), LlMemory::kHost)) {
    *watch = {.timeout_ns = duration_cast<std::chrono::nanoseconds>(options.timeout).count(), .state = Watch::kWaiting};
    timekeeper = std::jthread([now = std::atomic_ref(watch->now_ns)](const std::stop_token& stop) {
      for (StallTimer timer; !stop.stop_requested(); std::this_thread::sleep_for(StallTimer::kPollPeriod)) {
        now = duration_cast<std::chrono::nanoseconds>(timer.Elapsed()).count();
      }
    });
  }

  // Freeing memory waits for the kernels, so none may be left waiting.
  ~GroupState() { Abort(); }

  template <typename T>
  T* Zeroed(Device& device, size_t bytes, LlMemory where = LlMemory::kPeer) {
    const bool on_host = where == LlMemory::kHost;
    std::byte* const start = memory.emplace_back(on_host ? device.AllocatePinned(bytes) : device.Allocate(bytes)).get();
    on_host ? static_cast<void>(std::fill_n(start, bytes, std::byte{})) : device.Fill(start, 0, bytes);
    device.Synchronize();
    return reinterpret_cast<T*>(start);
  }

  void Abort() {
    int32_t waiting = Watch::kWaiting;
    std::atomic_ref(watch->state).compare_exchange_strong(waiting, Watch::kAborted);
    if (nccl) nccl->Abort();
  }

  const GroupOptions options;
  std::vector<Buffer> memory;
  Watch* const watch;
  std::unique_ptr<Nccl> nccl;
  Crossovers crossovers;
  bool is_loopback = false;
  std::jthread timekeeper;
};

class GpuCommunicator final : public Communicator {
 public:
  GpuCommunicator(Device& device, const LlBuffers& buffers, std::shared_ptr<GroupState> group)
      : device_(device),
        buffers_(buffers),
        group_(std::move(group)),
        staging_(group_->nccl ? group_->Zeroed<std::byte>(device, kStagingBytes) : nullptr) {}

  void Run(const AllReduceOp& op) override {
    const size_t count = static_cast<size_t>(op.rows) * op.out.normed.width;
    const size_t bytes = count * sizeof(Bf16);
    const bool is_large = op.rows > kMaxExactRows && (UsesNccl() || group_->is_loopback);
    if (!op.follows_partial) SelectStream(device_).Fence();
    if (!is_large && bytes < group_->crossovers.nccl_all_reduce) {
      return RunCustom(bytes < group_->crossovers.two_shot_all_reduce ? LaunchOneShot : LaunchTwoShot, op);
    }
    if (UsesNccl()) group_->nccl->AllReduce(buffers_.rank, op.partial, count, FencedStream());
    // What is left to do is what a layer does with its shared expert's output.
    LaunchMoeCombine(SelectStream(device_),
                     {.rows = op.rows, .shared = true, .hidden = op.out, .next_norm = op.next_norm, .add = op.add},
                     op.partial);
  }

  // Only the custom kernel can leave out lines, since the device alone knows which.
  void Run(const AllGatherOp& op) override {
    WINNOW_CHECK(op.own == nullptr ||
                 (op.wanted == nullptr && op.part % 2 == 0 && op.words == op.part * buffers_.ranks));
    const size_t part = kWordBytes * op.part;
    const bool is_large =
        op.wanted == nullptr && kWordBytes * op.lines * op.words >= group_->crossovers.nccl_all_gather;
    if (op.lines == 1 && op.own == nullptr && op.words == op.part * buffers_.ranks) {
      auto* const parts = static_cast<std::byte*>(op.data);
      if (is_large) return group_->nccl->AllGather(buffers_.rank, parts, part, FencedStream());
      if (group_->is_loopback && part * buffers_.ranks > kStagingBytes) return RepeatOwnPart(parts, part);
    }
    const size_t lines_at_once = kStagingBytes / (part * buffers_.ranks);
    if (!is_large || lines_at_once == 0) return RunCustom(LaunchAllGather, op);
    for (size_t first = 0; std::cmp_less(first, op.lines); first += lines_at_once) {
      GatherThroughNccl(op, first, std::min(lines_at_once, op.lines - first));
    }
  }

  void Run(const BroadcastOp& op) override {
    if (kWordBytes * op.words < group_->crossovers.nccl_broadcast) return RunCustom(LaunchBroadcast, op);
    group_->nccl->Broadcast(buffers_.rank, {static_cast<std::byte*>(op.data), kWordBytes * op.words}, FencedStream());
  }

  void Run(const AllToAllOp& op) override {
    const size_t bytes = sizeof(Bf16) * op.part * buffers_.ranks;
    if (group_->is_loopback) {
      return Check(cudaMemcpyAsync(op.to, op.from, bytes, cudaMemcpyDeviceToDevice, FencedStream()), "looping back");
    }
    if (bytes < group_->crossovers.nccl_all_to_all) return RunCustom(LaunchAllToAll, op);
    group_->nccl->AllToAll(buffers_.rank, op.from, op.to, op.part, FencedStream());
  }

  void Run(const CombineAttentionOp& op) override { RunCustom(LaunchCombineAttention, op); }

  bool HasFastLinks() const override { return group_->crossovers.fast_links; }
  bool UsesNccl() const override { return group_->nccl != nullptr; }
  void Abort() override { group_->Abort(); }

  void ThrowIfBroken() const override {
    const int32_t state = std::atomic_ref(group_->watch->state);
    if (state == Watch::kAborted) throw Closed();
    if (state != Watch::kWaiting) throw RankTimeout(state, group_->options.timeout);
  }

 private:
  template <typename Op>
  void RunCustom(void (*launch)(Stream&, const LlBuffers&, const Op&), const Op& op) {
    Stream& stream = SelectStream(device_);
    launch(stream, buffers_, op);
    if (group_->options.shared_gpus) stream.Fence();  // An early successor could fill the GPU while this kernel waits.
  }

  // For work that our next kernel must not overlap.
  cudaStream_t FencedStream() {
    Stream& stream = SelectStream(device_);
    stream.Fence();
    return stream.handle();
  }

  // What a loopback does in place of NCCL's all-gather.
  void RepeatOwnPart(std::byte* parts, size_t bytes) {
    for (int rank = 0; rank < buffers_.ranks; ++rank) {
      if (rank == buffers_.rank) continue;
      Check(cudaMemcpyAsync(parts + rank * bytes, parts + buffers_.rank * bytes, bytes, cudaMemcpyDeviceToDevice,
                            FencedStream()),
            "looping back");
    }
  }

  // NCCL wants each rank's part in one piece, so the staging buffer is [ranks, lines, part].
  void GatherThroughNccl(const AllGatherOp& op, size_t first_line, size_t lines) {
    cudaStream_t stream = FencedStream();
    const size_t line = kWordBytes * op.words;
    const size_t part = kWordBytes * op.part;
    const auto placed = [&](int rank) { return static_cast<std::byte*>(op.data) + first_line * line + rank * part; };
    const auto staged = [&](int rank) { return staging_ + rank * lines * part; };
    const auto copy = [&](int rank, std::byte* to, size_t to_stride, const std::byte* from, size_t from_stride) {
      if (rank * part >= line) return;
      Check(cudaMemcpy2DAsync(to, to_stride, from, from_stride, std::min(part, line - rank * part), lines,
                              cudaMemcpyDeviceToDevice, stream),
            "copying for an all-gather");
    };
    if (op.own != nullptr) {
      copy(buffers_.rank, staged(buffers_.rank), part, static_cast<const std::byte*>(op.own) + first_line * part, part);
    } else {
      copy(buffers_.rank, staged(buffers_.rank), part, placed(buffers_.rank), line);
    }
    group_->nccl->AllGather(buffers_.rank, staging_, lines * part, stream);
    for (int rank = 0; rank < buffers_.ranks; ++rank) {
      if (rank != buffers_.rank || op.own != nullptr) copy(rank, placed(rank), line, staged(rank), part);
    }
  }

  Device& device_;
  LlBuffers buffers_;
  std::shared_ptr<GroupState> group_;
  std::byte* staging_;
};

// One rank's view of its LL buffer, without the places where it sends.
LlBuffers OwnBuffers(Device& device, int rank, int ranks, const uint4* receive_buffer, GroupState& state) {
  return {.rank = rank,
          .ranks = ranks,
          .lanes = state.options.shared_gpus ? kSharedLanes : kLlLanes,
          .receive_buffer = receive_buffer,
          .epochs = state.Zeroed<uint32_t>(device, kLlLanes * sizeof(uint32_t)),
          .watch = state.watch};
}

}  // namespace

GpuGroup MakeGpuGroup(std::span<Device* const> devices, const GroupOptions& options, LlMemory memory, bool with_nccl) {
  const auto state = std::make_shared<GroupState>(*devices.front(), options);
  if (with_nccl) state->nccl = std::make_unique<Nccl>(GpusOf(devices));
  const auto ranks = static_cast<int>(devices.size());
  std::vector<uint4*> ll_buffers;
  for (Device* device : devices) ll_buffers.push_back(state->Zeroed<uint4>(*device, LlBufferBytes(ranks), memory));

  GpuGroup group = {.crossovers = {state, &state->crossovers}};
  for (int rank = 0; rank < ranks; ++rank) {
    LlBuffers buffers = OwnBuffers(*devices[rank], rank, ranks, ll_buffers[rank], *state);
    for (int peer = 0; peer < ranks; ++peer) buffers.send_buffers[peer] = ll_buffers[peer] + ptrdiff_t{rank} * kLlLanes;
    group.ranks.push_back(std::make_unique<GpuCommunicator>(*devices[rank], buffers, state));
  }
  return group;
}

}  // namespace cuda

std::unique_ptr<Communicator> LoopBackGpu(Device& device, int ranks, int rank) {
  const auto state = std::make_shared<cuda::GroupState>(device, GroupOptions());
  state->is_loopback = true;
  // There is no link to time. On NVLink the second crossing costs about as much as so many more bytes.
  state->crossovers.two_shot_all_reduce = size_t{256} << 10;
  state->crossovers.fast_links = true;
  auto* const ll_buffer = state->Zeroed<uint4>(device, LlBufferBytes(ranks));
  cuda::LlBuffers buffers = cuda::OwnBuffers(device, rank, ranks, ll_buffer, *state);
  // The packets for each peer come straight back, as that peer's.
  for (int peer = 0; peer < ranks; ++peer) buffers.send_buffers[peer] = ll_buffer + ptrdiff_t{peer} * kLlLanes;
  return std::make_unique<cuda::GpuCommunicator>(device, buffers, state);
}

}  // namespace winnow
