// Sorts the pairs of many rows into groups by expert. Each block counts all of the choices, which is quicker than
// sharing counts would be, and then places its own part of them.

#include <algorithm>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kMostBlocks = 64;
static_assert(kThreads >= kMaxExperts);

// An expert's pairs are dealt out evenly, since a group of a few would cost nearly as much as a full one.
struct Share {
  int first_group;
  int pairs;
  int group_pairs;  // In each group but the last.
};

__global__ __launch_bounds__(kThreads) void PermuteKernel(const __grid_constant__ RouteParams params) {
  auto* const shares = reinterpret_cast<Share*>(DynamicShared());
  auto* const earlier = reinterpret_cast<int*>(shares + kThreads);  // An expert's pairs before this block's next.
  const ExpertGroups& groups = params.groups;
  const int per_row = params.router.experts_per_token;
  const int choices = params.rows.count * per_row;
  const int part = CeilDiv(choices, static_cast<int>(gridDim.x));
  const int begin = blockIdx.x * part;
  const auto chosen = [&](int i) {
    const int expert = params.chosen[i] - params.first_expert;
    return expert < params.router.gate.shape.rows ? expert : -1;
  };
  Share& share = shares[threadIdx.x];
  share.pairs = earlier[threadIdx.x] = 0;
  __syncthreads();
  AwaitPredecessor();

  Sweep(threadIdx.x, choices, kThreads, chosen, [&](int i, int expert) {
    if (expert >= 0) atomicAdd(i < begin ? &earlier[expert] : &shares[expert].pairs, 1);
  });
  __syncthreads();
  share.pairs += earlier[threadIdx.x];
  const int count = CeilDiv(share.pairs, groups.size);
  const PrefixSum places = BlockPrefixSum(count);
  share.first_group = places.before;
  share.group_pairs = RoundUp(CeilDiv(share.pairs, max(count, 1)), int{kJobRowStep});
  __syncthreads();

  Sweep(begin + threadIdx.x, min(begin + part, choices), kThreads, chosen, [&](int i, int expert) {
    if (expert < 0) return;
    const Share& to = shares[expert];
    const int place = atomicAdd(&earlier[expert], 1);
    groups.pairs[(to.first_group + place / to.group_pairs) * groups.size + place % to.group_pairs] = i + i / per_row;
  });

  // A warp for each expert names and pads its groups.
  const int warps = gridDim.x * kThreads / kWarpSize;
  for (int expert = Warp() * gridDim.x + blockIdx.x; expert < params.router.gate.shape.rows; expert += warps) {
    const Share& of = shares[expert];
    for (int i = 0; i * of.group_pairs < of.pairs; ++i) {
      const int group = of.first_group + i;
      if (Lane() == 0) groups.expert[group] = expert;
      for (int place = min(of.pairs - i * of.group_pairs, of.group_pairs) + Lane(); place < groups.size;
           place += kWarpSize) {
        groups.pairs[group * groups.size + place] = -1;
      }
    }
  }
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  for (int i = places.total * groups.size + thread; i < groups.capacity * groups.size; i += warps * kWarpSize) {
    groups.pairs[i] = groups.expert[i / groups.size] = -1;
  }
  if (thread == 0) *groups.count = places.total;
}

}  // namespace

void LaunchPermute(Stream& stream, const RouteParams& params) {
  const int blocks = std::min(CeilDiv(params.rows.count * params.router.experts_per_token, kThreads), kMostBlocks);
  stream.Launch(PermuteKernel, {dim3(blocks), kThreads, (sizeof(Share) + sizeof(int)) * kThreads}, params);
}

}  // namespace winnow::cuda
