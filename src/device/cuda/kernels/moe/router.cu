// Chooses experts with four warps for each row. The block that finishes last then sorts the pairs into groups.

#include <algorithm>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow::cuda {
namespace {

constexpr int kBlockRows = 8;
constexpr int kRowThreads = 128;
constexpr int kThreads = kBlockRows * kRowThreads;  // A block that is alone has only its rows'.
constexpr int kBins = kMaxExpertsPerToken + 1;
static_assert(kThreads >= kMaxExperts);

__device__ int RowThread() { return static_cast<int>(threadIdx.x % kRowThreads); }

// An expert that may be among a row's best.
struct alignas(8) Candidate {
  uint32_t reversed_expert;  // So that the lower one wins a tie.
  uint32_t key;

  __device__ uint64_t Order() const { return std::bit_cast<uint64_t>(*this); }
};

template <int kExperts>
struct alignas(16) RowScores {
  uint32_t bin_bests[kBins];
  float scores[kExperts];
  union {
    uint32_t keys[kExperts];  // Of score + bias. 0 is below every expert.
    Candidate candidates[kExperts];
  };
  int chosen[kBins];
  int candidate_count;
  float scale;
};

template <int kExperts>
struct RouterShared {
  RowScores<kExperts> rows[kBlockRows];
  int counts[kMaxExperts];
  int group_of[kMaxExperts];
};

__device__ int OwnExpert(int i) { return i * kRowThreads + RowThread(); }

// Rules out the experts of all but the best groups. Lane g has group g.
__device__ void DropGroups(const Router& router, uint32_t* keys) {
  static_assert(kMaxExpertGroups <= kWarpSize);
  const int size = Lane() < router.groups ? router.gate.shape.rows / router.groups : 0;
  uint32_t* members = keys + Lane() * size;
  uint32_t first = 0;
  uint32_t second = 0;
  for (int i = 0; i < size; ++i) {
    second = max(second, min(first, members[i]));
    first = max(first, members[i]);
  }
  const auto value = [](uint32_t key) { return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFFU : ~key); };
  const uint32_t mine = OrderedKey(value(first) + value(second));

  int better = 0;
  for (int group = 0; group < router.groups; ++group) {
    const uint32_t other = __shfl_sync(kAllLanes, mine, group);
    better += other > mine || (other == mine && group < Lane());
  }
  for (int i = 0; better >= router.groups_per_token && i < size; ++i) members[i] = 0;
  __syncwarp();
}

// Leaves the `count` best experts in `chosen`, best first. Picking them one by one would be a long chain. Instead, the
// best keys of a few bins give a threshold that few others reach, and those few are ranked all at once.
template <int kCount>
__device__ void Choose(const uint32_t (&keys)[kCount], int count, RowScores<kCount * kRowThreads>& shared) {
  uint32_t best = 0;
#pragma unroll
  for (const uint32_t key : keys) best = max(best, key);
  atomicMax(&shared.bin_bests[Lane() % kBins], best);
  __syncthreads();
  best = shared.bin_bests[Lane() % kBins];
  int better = 0;
#pragma unroll
  for (const uint32_t other : shared.bin_bests) better += other > best;
  const uint32_t threshold = max(__reduce_min_sync(kAllLanes, better < count ? best : UINT32_MAX), 1U);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (keys[i] < threshold) continue;
    shared.candidates[atomicAdd(&shared.candidate_count, 1)] = {~static_cast<uint32_t>(OwnExpert(i)), keys[i]};
  }
  __syncthreads();

  constexpr int kLanes = 8;  // For each candidate.
  const int candidates = shared.candidate_count;
#pragma unroll 1
  for (int first = 0; first < candidates; first += kRowThreads / kLanes) {
    const int index = first + RowThread() / kLanes;
    const Candidate own = shared.candidates[index];
    int rank = 0;
#pragma unroll 1
    for (int i = Lane() % kLanes; i < candidates; i += kLanes) rank += shared.candidates[i].Order() > own.Order();
    rank = WarpReduce<kLanes>(rank, Add{});
    if (index < candidates && rank < count) shared.chosen[rank] = static_cast<int>(~own.reversed_expert);
  }
  __syncthreads();
}

// The whole block calls it. Thread j of a row returns its j-th choice, and the others -1.
template <int kCount>
__device__ int RouteRow(const RouteParams& params, RowScores<kCount * kRowThreads>& shared) {
  const Router& router = params.router;
  const int experts = router.gate.shape.rows;
  const int count = router.experts_per_token;
  const int wanted_row = static_cast<int>(blockIdx.x * kBlockRows + threadIdx.x / kRowThreads);
  const int row = min(wanted_row, params.rows.count - 1);
  const bool live = __ldcg(params.rows.slot + row) >= 0;
  const float* slices = params.logits + int64_t{row} * params.slices * kCount * kRowThreads + RowThread();
  float biases[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) biases[i] = router.bias[min(OwnExpert(i), experts - 1)];
  if (UniformWarp() % (kRowThreads / kWarpSize) == 1)
    shared.scale = InverseRms(params.x, row) * static_cast<float>(-M_LOG2E);
  if (RowThread() < kBins) shared.bin_bests[RowThread()] = shared.candidate_count = 0;
  AwaitPredecessor();  // The router's GEMM.

  float parts[kMaxRouterSlices * kCount] = {};
#pragma unroll
  for (int i = 0; i < kMaxRouterSlices * kCount; ++i) {
    if (i / kCount < params.slices) parts[i] = slices[i * kRowThreads];
  }
  __syncthreads();
  float logits[kCount] = {};
#pragma unroll
  for (int i = 0; i < kMaxRouterSlices * kCount; ++i) logits[i % kCount] += parts[i];
  uint32_t keys[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float score = __fdividef(1, 1 + Exp2(logits[i] * shared.scale));
    shared.scores[OwnExpert(i)] = score;
    keys[i] = OwnExpert(i) < experts ? max(OrderedKey(score + biases[i]), 1U) : 0;
  }
  if (__builtin_expect(router.groups > 1, false)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared.keys[OwnExpert(i)] = keys[i];
    __syncthreads();
    if (RowThread() < kWarpSize) DropGroups(router, shared.keys);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = shared.keys[OwnExpert(i)];
  }
  Choose(keys, count, shared);

  const int expert = shared.chosen[min(Lane(), count - 1)];
  const float score = Lane() < count ? shared.scores[expert] : 0;
  const float total = WarpReduce<kBins>(score, Add{});
  if (RowThread() >= count || row != wanted_row) return -1;
  params.weights[row * count + Lane()] = (router.normalize ? __fdividef(score, total + 1e-20F) : score) * router.scale;
  return params.chosen[row * count + Lane()] = live ? expert : -1;
}

// The blocks divide the groups among them.
__device__ void ClearGroups(const ExpertGroups& groups, int* by_expert) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int threads = gridDim.x * blockDim.x;
#pragma unroll 1
  for (int i = threadIdx.x; i < kMaxExperts; i += blockDim.x) by_expert[i] = 0;
#pragma unroll 1
  for (int i = thread; i < groups.capacity * groups.size; i += threads) {
    groups.pairs[i] = -1;
    if (i < groups.capacity) groups.expert[i] = -1;
  }
}

// One block's rows fit into one group for each expert, which the first thread to choose it opens.
__device__ void GroupOwnChoices(const RouteParams& params, int expert, int* counts, int& opened, int* group_of) {
  static_assert(kBlockRows <= kMmaRows);
  if (params.rows.count == 1) {
    if (expert < 0) return;
    params.groups.expert[Lane()] = expert;
    params.groups.pairs[Lane() * params.groups.size] = Lane();
    return;
  }
  const int place = expert >= 0 ? atomicAdd(&counts[expert], 1) : -1;
  if (place == 0) params.groups.expert[group_of[expert] = atomicAdd(&opened, 1)] = expert;
  __syncthreads();
  const int pair = threadIdx.x / kRowThreads * (params.router.experts_per_token + 1) + Lane();
  if (place >= 0) params.groups.pairs[group_of[expert] * params.groups.size + place] = pair;
}

// A counting sort. The order within an expert varies from run to run, which changes no row's arithmetic.
__device__ void Group(const RouteParams& params, int* cursor) {
  const ExpertGroups& groups = params.groups;
  const int per_row = params.router.experts_per_token;
  const int choices = params.rows.count * per_row;
  const auto chosen = [&](int i) { return __ldcg(params.chosen + i); };

  for (int i = threadIdx.x; i < choices; i += kThreads) {
    if (const int expert = chosen(i); expert >= 0) atomicAdd(&cursor[expert], 1);
  }
  __syncthreads();

  const int count = threadIdx.x < kMaxExperts ? CeilDiv(cursor[threadIdx.x], groups.size) : 0;
  const int first = BlockPrefixSum(count).before;
  if (count > 0) cursor[threadIdx.x] = first * groups.size;
  for (int i = first; i < first + count; ++i) groups.expert[i] = threadIdx.x;
  __syncthreads();
  for (int i = threadIdx.x; i < choices; i += kThreads) {
    if (const int expert = chosen(i); expert >= 0) groups.pairs[atomicAdd(&cursor[expert], 1)] = i + i / per_row;
  }
}

__device__ bool FinishesLast(unsigned* finished_blocks) {
  __threadfence();
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && atomicInc(finished_blocks, gridDim.x - 1) == gridDim.x - 1);
}

template <int kExperts>
__global__ __launch_bounds__(kThreads, 1) void RouterKernel(const __grid_constant__ RouteParams params) {
  auto& shared = *reinterpret_cast<RouterShared<kExperts>*>(DynamicShared());
  __shared__ int opened;
  ReleaseSuccessor();  // The experts, which need nothing of the router's GEMM.
  const bool alone = gridDim.x == 1;
  if (alone || params.groups.size == kMmaRows) ClearGroups(params.groups, shared.counts);
  if (threadIdx.x == 0) opened = 0;
  const int expert = RouteRow<kExperts / kRowThreads>(params, shared.rows[threadIdx.x / kRowThreads]);
  if (alone) return GroupOwnChoices(params, expert, shared.counts, opened, shared.group_of);
  if (params.groups.size == kMmaRows && FinishesLast(params.finished_blocks)) Group(params, shared.counts);
}

template <int kExperts>
void Launch(Stream& stream, const RouteParams& params) {
  const int rows = params.rows.count;
  const Grid grid = {dim3(CeilDiv(rows, kBlockRows)), std::min(rows, kBlockRows) * kRowThreads,
                     sizeof(RouterShared<kExperts>)};
  stream.Launch(RouterKernel<kExperts>, grid, params);
}

}  // namespace

void LaunchRoute(Stream& stream, const RouteParams& params) {
  const bool many = RouterStride(params.router.gate.shape.rows) == kMaxExperts;
  (many ? Launch<kMaxExperts> : Launch<kMaxExperts / 2>)(stream, params);
}

}  // namespace winnow::cuda
