// Chooses experts with a warp for each row. The block that finishes last then sorts the pairs into groups.

#include "device/cuda/kernels/experts.h"
#include "device/cuda/kernels/vector.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = kMaxExperts;
constexpr int kBlockRows = 8;
constexpr int kLaneExperts = kMaxExperts / kWarpSize;

struct Scores {
  float score[kBlockRows][kMaxExperts];
  uint32_t key[kBlockRows][kMaxExperts];  // Of score + bias. 0 is below every expert.
};

// A thread for each expert.
__device__ void Score(const RouteParams& params, int first_row, int rows, float bias, Scores& scores) {
  const int experts = params.router.gate.shape.rows;
  const int expert = threadIdx.x;
  if (expert >= experts) return;
#pragma unroll 4
  for (int r = 0; r < rows; ++r) {
    const float* slices = params.logits + int64_t{first_row + r} * params.slices * experts + expert;
    float logit = 0;
#pragma unroll
    for (int slice = 0; slice < kMaxRouterSlices; ++slice) logit += slice < params.slices ? slices[slice * experts] : 0;
    const float score = 1 / (1 + expf(-logit));
    scores.score[r][expert] = score;
    scores.key[r][expert] = max(OrderedKey(score + bias), 1U);
  }
}

// Lane j ends up with the row's j-th choice.
__device__ void Choose(const RouteParams& params, int row, const float* score, const uint32_t* key) {
  const Router& router = params.router;
  const bool live = params.rows.slot[row] >= 0;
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

  if (Lane() >= router.experts_per_token) return;
  const int at = row * router.experts_per_token + Lane();
  params.chosen[at] = live ? mine : -1;
  params.weights[at] = (router.normalize ? score[mine] / (total + 1e-20F) : score[mine]) * router.scale;
}

// A counting sort. The order within an expert varies from run to run, which changes no row's arithmetic.
__device__ void Group(const RouteParams& params) {
  __shared__ int cursor[kMaxExperts];
  const ExpertGroups& groups = params.groups;
  const int per_row = params.router.experts_per_token;
  const int choices = params.rows.count * per_row;
  const auto chosen = [&](int i) { return __ldcg(params.chosen + i); };

  cursor[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < groups.capacity; i += kThreads) groups.expert[i] = -1;
  for (int i = threadIdx.x; i < groups.capacity * params.group_size; i += kThreads) groups.pairs[i] = -1;
  __syncthreads();
  Sweep(threadIdx.x, choices, kThreads, chosen, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&cursor[expert], 1);
  });
  __syncthreads();

  const int count = CeilDiv(cursor[threadIdx.x], params.group_size);
  const int first = BlockPrefixSum(count);
  for (int i = 0; i < count; ++i) groups.expert[first + i] = threadIdx.x;
  cursor[threadIdx.x] = first * params.group_size;
  __syncthreads();
  Sweep(threadIdx.x, choices, kThreads, chosen, [&](int i, int expert) {
    if (expert >= 0) groups.pairs[atomicAdd(&cursor[expert], 1)] = i + i / per_row;
  });
}

__device__ bool FinishesLast(unsigned* finished_blocks) {
  if (gridDim.x == 1) return __syncthreads_or(true);
  __threadfence();
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && atomicInc(finished_blocks, gridDim.x - 1) == gridDim.x - 1);
}

__global__ __launch_bounds__(kThreads, 2) void RouteKernel(const __grid_constant__ RouteParams params) {
  Scores& scores = *reinterpret_cast<Scores*>(DynamicShared());
  const float bias = threadIdx.x < params.router.gate.shape.rows ? params.router.bias[threadIdx.x] : 0;
  AwaitPredecessor();

  const int first_row = blockIdx.x * kBlockRows;
  const int rows = min(kBlockRows, params.rows.count - first_row);
  Score(params, first_row, rows, bias, scores);
  __syncthreads();
  if (Warp() < rows) Choose(params, first_row + Warp(), scores.score[Warp()], scores.key[Warp()]);
  if (FinishesLast(params.finished_blocks)) Group(params);
}

}  // namespace

void LaunchRoute(Queue& queue, const RouteParams& params) {
  queue.Launch(RouteKernel, {dim3(CeilDiv(params.rows.count, kBlockRows)), kThreads, sizeof(Scores)}, params);
}

}  // namespace winnow::cuda
