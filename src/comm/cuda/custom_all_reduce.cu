// The custom collectives. A thread talks only to the same thread of each peer, so no block waits for another to start.

#include <algorithm>
#include <cfloat>

#include "comm/cuda/custom_all_reduce.h"
#include "device/cuda/kernels/common/vector.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 64;
constexpr int kPollsBeforeWatch = 1024;

template <typename Op>
struct CollectiveParams {
  LlBuffers buffers;
  Op op;
};

using Packets = uint2[kMaxGroupRanks];  // The words of one for each rank.

// One thread's lane. It keeps the epoch in a register while it lives.
class LlChannel {
 public:
  __device__ explicit LlChannel(const LlBuffers& buffers)
      : buffers_(buffers),
        lane_(blockIdx.x * kThreads + threadIdx.x),
        epoch_(buffers.ranks > 1 ? __ldcg(buffers.epochs + lane_) : 0) {}

  __device__ ~LlChannel() {
    if (buffers_.ranks > 1) buffers_.epochs[lane_] = epoch_;
  }

  __device__ int lane() const { return lane_; }

  __device__ void AllGather(uint2 mine, Packets& all) {
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) all[r] = mine;
    AllToAll(all);
  }

  // Runs one epoch: sends all[r] to rank r, and puts that rank's in its place. Where a rank does not answer, what was
  // sent stands in, so that later kernels get valid input.
  __device__ void AllToAll(Packets& all) {
    const int at = ++epoch_ % 2 * buffers_.ranks * kLlLanes + lane_;
    unsigned missing = (1U << buffers_.ranks) - 1 - (1U << buffers_.rank);
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (missing >> r & 1) StoreVolatile(buffers_.send_buffers[r] + at, {all[r].x, epoch_, all[r].y, epoch_});
    }
    int64_t since = -1;
    for (unsigned polls = 1; missing != 0; ++polls) {
      uint4 packets[kMaxGroupRanks];
#pragma unroll
      for (int r = 0; r < kMaxGroupRanks; ++r) {
        if (missing >> r & 1) packets[r] = LoadVolatile(buffers_.receive_buffer + at + r * kLlLanes);
      }
#pragma unroll
      for (int r = 0; r < kMaxGroupRanks; ++r) {
        if ((missing >> r & 1) == 0 || packets[r].y != epoch_ || packets[r].w != epoch_) continue;
        all[r] = {packets[r].x, packets[r].z};
        missing -= 1U << r;
      }
      if (missing != 0 && (given_up_ || (polls % kPollsBeforeWatch == 0 && GivesUp(missing, since)))) return;
    }
  }

 private:
  __device__ bool GivesUp(unsigned missing, int64_t& since) {
    volatile Watch& watch = *buffers_.watch;
    const int64_t now = watch.now_ns;
    if (since < 0) since = now;
    if (watch.state == Watch::kWaiting && now - since > watch.timeout_ns) watch.state = __ffs(missing) - 1;
    return given_up_ = watch.state != Watch::kWaiting;
  }

  const LlBuffers& buffers_;
  int lane_;
  uint32_t epoch_;
  bool given_up_ = false;
};

__device__ inline float4 SumInOrder(const Packets& all, int ranks) {
  float4 sum = {};
#pragma unroll
  for (int r = 0; r < kMaxGroupRanks; ++r) {
    if (r < ranks) sum = sum + UnpackBf16(all[r]);
  }
  return sum;
}

// A packet is four values. The residual and the next norm are applied on arrival. The kernel before it writes only the
// partial sums.
__global__ __launch_bounds__(kThreads) void OneShotAllReduceKernel(
    const __grid_constant__ CollectiveParams<AllReduceOp> params) {
  const AllReduceOp& op = params.op;
  const int row_packets = op.out.normed.width / 4;
  const int packets = op.rows * row_packets;
  ReleaseSuccessor();  // Until it has waited, the next operation reads only weights and residual streams.
  LlChannel channel(params.buffers);
  for (int i = channel.lane(); i - Lane() < packets; i += gridDim.x * kThreads) {
    const HiddenStore store(op.out, op.next_norm, op.add, i < packets ? i / row_packets : -1, i % row_packets * 4);
    const uint2* own = reinterpret_cast<const uint2*>(op.partial) + i;
    AwaitPredecessor();
    float4 sum = {};
    if (i < packets) {
      Packets all;
      channel.AllGather(*own, all);
      sum = SumInOrder(all, params.buffers.ranks);
    }
    store(sum);
  }
}

// Of every ranks * kWarpSize packets, each rank is given kWarpSize. A thread sends each rank its packet, reduces the
// ones that it gets to one, and shares that. It calls `store` with its whole warp, perhaps for packets past the end.
// What `reduce` and `store` need for a packet, `prepare` loads while the kernel before this one runs.
template <typename Load, typename Prepare, typename Reduce, typename Store>
__device__ inline void TwoShot(const LlBuffers& buffers, int packets, Load load, Prepare prepare, Reduce reduce,
                               Store store) {
  LlChannel channel(buffers);
  const int ranks = buffers.ranks;
  for (int i = (channel.lane() - Lane()) * ranks + Lane(); i - Lane() < packets; i += gridDim.x * kThreads * ranks) {
    decltype(prepare(0)) prepared[kMaxGroupRanks];
    const auto own = prepare(i + buffers.rank * kWarpSize);
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (r < ranks) prepared[r] = prepare(i + r * kWarpSize);
    }
    AwaitPredecessor();
    Packets all;
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      all[r] = r < ranks && i + r * kWarpSize < packets ? load(i + r * kWarpSize) : uint2{};
    }
    channel.AllToAll(all);
    channel.AllGather(reduce(all, own), all);
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (r < ranks) store(prepared[r], all[r]);
    }
  }
}

// The residual is the same on every rank, so the one that sums can add it. What it shares is then rounded just once, as
// in the one-shot kernel.
__global__ __launch_bounds__(kThreads) void TwoShotAllReduceKernel(
    const __grid_constant__ CollectiveParams<AllReduceOp> params) {
  const AllReduceOp& op = params.op;
  const int row_packets = op.out.normed.width / 4;
  const int packets = op.rows * row_packets;
  ReleaseSuccessor();  // As above.
  TwoShot(
      params.buffers, packets, [&](int i) { return reinterpret_cast<const uint2*>(op.partial)[i]; },
      [&](int i) {
        return HiddenStore(op.out, op.next_norm, op.add, i < packets ? i / row_packets : -1, i % row_packets * 4);
      },
      [&](const Packets& all, const HiddenStore& store) {
        return PackBf16(store.PlusResidual(SumInOrder(all, params.buffers.ranks)));
      },
      [&](const HiddenStore& store, uint2 sum) { store.Replace(UnpackBf16(sum)); });
}

// A scatter and an all-gather, so that the first rank's link carries the data twice and not once for each rank.
__global__ __launch_bounds__(kThreads) void BroadcastKernel(
    const __grid_constant__ CollectiveParams<BroadcastOp> params) {
  auto* const words = static_cast<uint32_t*>(params.op.data);
  const int count = params.op.words;
  AwaitPredecessor();
  TwoShot(
      params.buffers, CeilDiv(count, 2),
      [&](int i) { return uint2{words[2 * i], 2 * i + 1 < count ? words[2 * i + 1] : 0}; }, [](int i) { return i; },
      [](const Packets& all, int) { return all[0]; },
      [&](int i, uint2 packet) {
        if (2 * i < count) words[2 * i] = packet.x;
        if (2 * i + 1 < count) words[2 * i + 1] = packet.y;
      });
}

__global__ __launch_bounds__(kThreads) void AllGatherKernel(
    const __grid_constant__ CollectiveParams<AllGatherOp> params) {
  const AllGatherOp& op = params.op;
  AwaitPredecessor();
  LlChannel channel(params.buffers);
  const int line_packets = CeilDiv(op.part, 2);
  for (int64_t i = channel.lane(); i < int64_t{op.lines} * line_packets; i += gridDim.x * kThreads) {
    if (op.wanted != nullptr && op.wanted[i / line_packets] == 0) continue;
    uint32_t* line = static_cast<uint32_t*>(op.data) + i / line_packets * op.words;
    const auto word = [&](int rank, int half) {
      const int offset = static_cast<int>(i % line_packets) * 2 + half;
      return offset < op.part && rank * op.part + offset < op.words ? line + rank * op.part + offset : nullptr;
    };
    const auto mine = [&](int half) { return word(params.buffers.rank, half) ? *word(params.buffers.rank, half) : 0; };
    Packets all;
    channel.AllGather({mine(0), mine(1)}, all);
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (word(r, 0) != nullptr) *word(r, 0) = all[r].x;
      if (word(r, 1) != nullptr) *word(r, 1) = all[r].y;
    }
  }
}

// For all the lines, when every part is whole and is made of whole packets. It is on the path of every layer under
// -dcp.
__global__ __launch_bounds__(kThreads) void AllGatherPacketsKernel(
    const __grid_constant__ CollectiveParams<AllGatherOp> params) {
  const AllGatherOp& op = params.op;
  const int ranks = params.buffers.ranks;
  const unsigned part = op.part / 2;
  AwaitPredecessor();
  LlChannel channel(params.buffers);
  for (unsigned i = channel.lane(); i < op.lines * part; i += gridDim.x * kThreads) {
    uint2* const to = static_cast<uint2*>(op.data) + size_t{i / part} * part * ranks + i % part;
    Packets all;
    channel.AllGather(op.own != nullptr ? static_cast<const uint2*>(op.own)[i] : to[params.buffers.rank * part], all);
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (r < ranks) to[r * part] = all[r];
    }
  }
}

// A warp takes 31 packets of sums. They belong to at most two heads, whose denominators travel in its last lane, so
// that one exchange is enough.
constexpr int kWarpSumPackets = kWarpSize - 1;
constexpr int kHeadPackets = kLatentDim / 4;

__global__ __launch_bounds__(kThreads) void CombineAttentionKernel(
    const __grid_constant__ CollectiveParams<CombineAttentionOp> params) {
  const CombineAttentionOp& op = params.op;
  const int ranks = params.buffers.ranks;
  const int packets = op.rows * op.heads * kHeadPackets;
  // Where the first rank's head is, for one of this rank's.
  const auto source = [&](int packet) {
    const int query = min(packet, packets - 1) / kHeadPackets;
    return query / op.heads * ranks * op.heads + query % op.heads;
  };
  ReleaseSuccessor();  // The value GEMM, which reads only weights until it has waited, or an all-gather.
  AwaitPredecessor();
  LlChannel channel(params.buffers);
  const int step = gridDim.x * kThreads / kWarpSize * kWarpSumPackets;
  for (int first = channel.lane() / kWarpSize * kWarpSumPackets; first < packets; first += step) {
    const int i = first + Lane();
    const bool has_sums = Lane() < kWarpSumPackets;
    const auto* sums = reinterpret_cast<const uint2*>(op.sums) + source(i) * kHeadPackets + i % kHeadPackets;
    const auto* log_totals = reinterpret_cast<const uint32_t*>(op.log_totals);
    const int heads[2] = {source(first), source(first + kWarpSumPackets - 1)};
    Packets all;
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      const int head = min(r, ranks - 1) * op.heads;
      all[r] = has_sums ? sums[head * kHeadPackets] : uint2{log_totals[heads[0] + head], log_totals[heads[1] + head]};
    }
    channel.AllToAll(all);

    float weights[kMaxGroupRanks];
    float peak = -FLT_MAX;
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      const uint2 both = {__shfl_sync(kAllLanes, all[r].x, kWarpSumPackets),
                          __shfl_sync(kAllLanes, all[r].y, kWarpSumPackets)};
      weights[r] = __uint_as_float(i / kHeadPackets == first / kHeadPackets ? both.x : both.y);
      if (r < ranks) peak = fmaxf(peak, weights[r]);
    }
    float4 sum = {};
    float total = 0;
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (r >= ranks) continue;
      const float weight = Exp2(weights[r] - peak);
      sum = Fma(UnpackBf16(all[r]), weight, sum);
      total += weight;
    }
    if (has_sums && i < packets) Store4(op.out + 4 * i, sum * (total == 0 ? 0 : __fdividef(1, total)));
  }
}

__global__ __launch_bounds__(kThreads) void AllToAllKernel(
    const __grid_constant__ CollectiveParams<AllToAllOp> params) {
  const int64_t packets = params.op.part / 4;
  AwaitPredecessor();
  LlChannel channel(params.buffers);
  for (int64_t i = channel.lane(); i < packets; i += gridDim.x * kThreads) {
    Packets all;
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (r < params.buffers.ranks) all[r] = reinterpret_cast<const uint2*>(params.op.from)[r * packets + i];
    }
    channel.AllToAll(all);
#pragma unroll
    for (int r = 0; r < kMaxGroupRanks; ++r) {
      if (r < params.buffers.ranks) reinterpret_cast<uint2*>(params.op.to)[r * packets + i] = all[r];
    }
  }
}

Grid GridFor(const LlBuffers& buffers, int64_t packets) {
  return {dim3(static_cast<unsigned>(CeilDiv<int64_t>(std::min<int64_t>(packets, buffers.lanes), kThreads))), kThreads};
}

Grid TwoShotGrid(const LlBuffers& buffers, int64_t packets) {
  return GridFor(buffers, CeilDiv<int64_t>(packets, buffers.ranks));
}

}  // namespace

void LaunchOneShot(Stream& stream, const LlBuffers& buffers, const AllReduceOp& op) {
  stream.Launch(OneShotAllReduceKernel, GridFor(buffers, int64_t{op.rows} * op.out.normed.width / 4), {buffers, op});
}

void LaunchTwoShot(Stream& stream, const LlBuffers& buffers, const AllReduceOp& op) {
  stream.Launch(TwoShotAllReduceKernel, TwoShotGrid(buffers, int64_t{op.rows} * op.out.normed.width / 4),
                {buffers, op});
}

void LaunchBroadcast(Stream& stream, const LlBuffers& buffers, const BroadcastOp& op) {
  stream.Launch(BroadcastKernel, TwoShotGrid(buffers, CeilDiv(op.words, 2)), {buffers, op});
}

void LaunchAllToAll(Stream& stream, const LlBuffers& buffers, const AllToAllOp& op) {
  stream.Launch(AllToAllKernel, GridFor(buffers, op.part / 4), {buffers, op});
}

void LaunchAllGather(Stream& stream, const LlBuffers& buffers, const AllGatherOp& op) {
  const bool in_packets = op.wanted == nullptr && op.part % 2 == 0 && op.words == op.part * buffers.ranks;
  stream.Launch(in_packets ? AllGatherPacketsKernel : AllGatherKernel,
                GridFor(buffers, int64_t{op.lines} * CeilDiv(op.part, 2)), {buffers, op});
}

void LaunchCombineAttention(Stream& stream, const LlBuffers& buffers, const CombineAttentionOp& op) {
  const int warps = CeilDiv(op.rows * op.heads * kHeadPackets, kWarpSumPackets);
  stream.Launch(CombineAttentionKernel, GridFor(buffers, int64_t{warps} * kWarpSize), {buffers, op});
}

}  // namespace winnow::cuda
