// Chooses experts with a warp for each row. The block that finishes last then sorts the pairs into groups.

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow::cuda {
namespace {

constexpr int kBlockRows = 8;
constexpr int kThreads = kBlockRows * kWarpSize;
constexpr int kThreadExperts = kMaxExperts / kThreads;

struct Scores {
  float score[kBlockRows][kMaxExperts];
  uint32_t key[kBlockRows][kMaxExperts];  // Of score + bias. 0 is below every expert.
  int counts[kMaxExperts];
  int group_of[kMaxExperts];
};

// A thread for four experts of a row.
template <int kExperts>
__device__ void Score(const RouteParams& params, int first_row, int rows, const float (&biases)[4], Scores& scores) {
  const int stride = RoundUp(params.router.gate.shape.rows, 4);
  const int first = threadIdx.x * 4 % kExperts;
#pragma unroll 1
  for (int r = threadIdx.x * 4 / kExperts; r < rows && first < stride; r += kThreads * 4 / kExperts) {
    const float* slices = params.logits + int64_t{first_row + r} * params.slices * stride + first;
    float4 parts[kMaxRouterSlices];
#pragma unroll
    for (int i = 0; i < kMaxRouterSlices; ++i) parts[i] = i < params.slices ? Load4(slices + i * stride) : float4{};
    float4 sum = {};
#pragma unroll
    for (const float4& part : parts) sum = sum + part;
    const float logits[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float score = __fdividef(1, 1 + __expf(-logits[i]));
      scores.score[r][first + i] = score;
      scores.key[r][first + i] = max(OrderedKey(score + biases[i]), 1U);
    }
  }
}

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

// Lane j returns the row's j-th choice, or -1.
template <int kLaneExperts>
__device__ int Choose(const RouteParams& params, int row, bool live, Scores& scores) {
  const float* score = scores.score[Warp()];
  uint32_t* key = scores.key[Warp()];
  const Router& router = params.router;
  if (router.groups > 1) DropGroups(router, key);
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = i * kWarpSize + Lane();
    keys[i] = expert < router.gate.shape.rows ? key[expert] : 0;
  }

  int mine = 0;
  float total = 0;
  for (int j = 0; j < router.experts_per_token; ++j) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t candidate : keys) best = max(best, candidate);
    best = __reduce_max_sync(kAllLanes, best);
    int expert = kMaxExperts;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) expert = min(expert, keys[i] == best ? i * kWarpSize + Lane() : kMaxExperts);
    expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = i * kWarpSize + Lane() == expert ? 0 : keys[i];
    total += score[expert];
    if (Lane() == j) mine = expert;
  }

  if (Lane() >= router.experts_per_token) return -1;
  const int at = row * router.experts_per_token + Lane();
  params.weights[at] = (router.normalize ? __fdividef(score[mine], total + 1e-20F) : score[mine]) * router.scale;
  return params.chosen[at] = live ? mine : -1;
}

// The blocks divide the groups among them.
__device__ void ClearGroups(const ExpertGroups& groups, int* by_expert) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  for (int i = threadIdx.x; i < kMaxExperts; i += kThreads) by_expert[i] = 0;
  for (int i = thread; i < groups.capacity; i += gridDim.x * kThreads) groups.expert[i] = -1;
  for (int i = thread; i < groups.capacity * groups.size; i += gridDim.x * kThreads) groups.pairs[i] = -1;
}

// One block's rows fit into one group for each expert, which the first thread to choose it opens.
__device__ void GroupOwnChoices(const RouteParams& params, int expert, int* counts, int& opened, int* group_of) {
  static_assert(kBlockRows <= kMmaRows);
  const int place = expert >= 0 ? atomicAdd(&counts[expert], 1) : -1;
  if (place == 0) params.groups.expert[group_of[expert] = atomicAdd(&opened, 1)] = expert;
  __syncthreads();
  const int pair = Warp() * (params.router.experts_per_token + 1) + Lane();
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

  int* own = cursor + threadIdx.x * kThreadExperts;
  int count = 0;
  for (int i = 0; i < kThreadExperts; ++i) count += CeilDiv(own[i], groups.size);
  int next = BlockPrefixSum(count).before;
  for (int i = 0; i < kThreadExperts; ++i) {
    const int end = next + CeilDiv(own[i], groups.size);
    own[i] = next * groups.size;
    for (; next < end; ++next) groups.expert[next] = threadIdx.x * kThreadExperts + i;
  }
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

template <int kLaneExperts>
__global__ __launch_bounds__(kThreads, 4) void RouterKernel(const __grid_constant__ RouteParams params) {
  Scores& scores = *reinterpret_cast<Scores*>(DynamicShared());
  __shared__ int opened;
  constexpr int kExperts = kLaneExperts * kWarpSize;
  float biases[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    biases[i] =
        params.router.bias[min(static_cast<int>(threadIdx.x) * 4 % kExperts + i, params.router.gate.shape.rows - 1)];
  }
  const int first_row = blockIdx.x * kBlockRows;
  const int rows = min(kBlockRows, params.rows.count - first_row);
  const bool live = Warp() < rows && __ldcg(params.rows.slot + first_row + Warp()) >= 0;
  const bool alone = gridDim.x == 1;
  if (alone || params.groups.size == kMmaRows) ClearGroups(params.groups, scores.counts);
  if (threadIdx.x == 0) opened = 0;
  AwaitPredecessor();  // The router's GEMM.

  Score<kExperts>(params, first_row, rows, biases, scores);
  __syncthreads();
  const int expert = Warp() < rows ? Choose<kLaneExperts>(params, first_row + Warp(), live, scores) : -1;
  if (alone) return GroupOwnChoices(params, expert, scores.counts, opened, scores.group_of);
  if (params.groups.size == kMmaRows && FinishesLast(params.finished_blocks)) Group(params, scores.counts);
}

}  // namespace

void LaunchRoute(Stream& stream, const RouteParams& params) {
  const auto kernel =
      params.router.gate.shape.rows <= 8 * kWarpSize ? RouterKernel<8> : RouterKernel<kMaxExperts / kWarpSize>;
  stream.Launch(kernel, {dim3(CeilDiv(params.rows.count, kBlockRows)), kThreads, sizeof(Scores)}, params);
}

}  // namespace winnow::cuda
