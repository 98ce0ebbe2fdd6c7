// Chooses experts with a warp for each row. The block that finishes last then sorts the pairs into groups.

#include "device/cuda/kernels/experts.h"
#include "device/cuda/kernels/vector.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = kMaxExperts;
constexpr int kBlockRows = 8;

struct Scores {
  float score[kBlockRows][kMaxExperts];
  uint32_t key[kBlockRows][kMaxExperts];  // Of score + bias. 0 is below every expert.
  int32_t chosen[kBlockRows * kMaxExpertsPerToken];
};

// A thread for each expert.
__device__ void Score(const RouteParams& params, int first_row, int rows, float bias, Scores& scores) {
  const int experts = params.router.gate.shape.rows;
  const int expert = threadIdx.x;
  if (expert >= experts) return;
  float logits[kBlockRows] = {};
#pragma unroll
  for (int r = 0; r < kBlockRows; ++r) {
    const float* slices = params.logits + int64_t{first_row + r} * params.slices * experts + expert;
#pragma unroll
    for (int slice = 0; slice < kMaxRouterSlices; ++slice) {
      logits[r] += r < rows && slice < params.slices ? slices[slice * experts] : 0;
    }
  }
#pragma unroll
  for (int r = 0; r < kBlockRows; ++r) {
    if (r >= rows) break;
    const float score = 1 / (1 + expf(-logits[r]));
    scores.score[r][expert] = score;
    scores.key[r][expert] = max(OrderedKey(score + bias), 1U);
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

// Lane j ends up with the row's j-th choice.
template <int kLaneExperts>
__device__ void Choose(const RouteParams& params, int row, bool live, Scores& scores) {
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

  if (Lane() >= router.experts_per_token) return;
  const int at = row * router.experts_per_token + Lane();
  params.chosen[at] = scores.chosen[Warp() * router.experts_per_token + Lane()] = live ? mine : -1;
  params.weights[at] = (router.normalize ? score[mine] / (total + 1e-20F) : score[mine]) * router.scale;
}

// A counting sort. The order within an expert varies from run to run, which changes no row's arithmetic.
__device__ void Group(const RouteParams& params, const Scores& scores) {
  __shared__ int cursor[kMaxExperts];
  const ExpertGroups& groups = params.groups;
  const int per_row = params.router.experts_per_token;
  const int choices = params.rows.count * per_row;
  const auto chosen = [&](int i) { return gridDim.x == 1 ? scores.chosen[i] : __ldcg(params.chosen + i); };

  cursor[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < groups.capacity; i += kThreads) groups.expert[i] = -1;
  for (int i = threadIdx.x; i < groups.capacity * groups.size; i += kThreads) groups.pairs[i] = -1;
  __syncthreads();
  for (int i = threadIdx.x; i < choices; i += kThreads) {
    if (const int expert = chosen(i); expert >= 0) atomicAdd(&cursor[expert], 1);
  }
  __syncthreads();

  const int count = CeilDiv(cursor[threadIdx.x], groups.size);
  const int first = BlockPrefixSum(count).before;
  for (int i = 0; i < count; ++i) groups.expert[first + i] = threadIdx.x;
  cursor[threadIdx.x] = first * groups.size;
  __syncthreads();
  for (int i = threadIdx.x; i < choices; i += kThreads) {
    if (const int expert = chosen(i); expert >= 0) groups.pairs[atomicAdd(&cursor[expert], 1)] = i + i / per_row;
  }
}

__device__ bool FinishesLast(unsigned* finished_blocks) {
  if (gridDim.x == 1) return __syncthreads_or(true);
  __threadfence();
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && atomicInc(finished_blocks, gridDim.x - 1) == gridDim.x - 1);
}

template <int kLaneExperts>
__global__ __launch_bounds__(kThreads, 2) void RouteKernel(const __grid_constant__ RouteParams params) {
  Scores& scores = *reinterpret_cast<Scores*>(DynamicShared());
  const float bias = threadIdx.x < params.router.gate.shape.rows ? params.router.bias[threadIdx.x] : 0;
  const int first_row = blockIdx.x * kBlockRows;
  const int rows = min(kBlockRows, params.rows.count - first_row);
  const bool live = Warp() < rows && __ldcg(params.rows.slot + first_row + Warp()) >= 0;
  AwaitPredecessor();  // The router's product.

  Score(params, first_row, rows, bias, scores);
  __syncthreads();
  if (Warp() < rows) Choose<kLaneExperts>(params, first_row + Warp(), live, scores);
  if (FinishesLast(params.finished_blocks)) Group(params, scores);
}

}  // namespace

void LaunchRoute(Queue& queue, const RouteParams& params) {
  const auto kernel =
      params.router.gate.shape.rows <= 8 * kWarpSize ? RouteKernel<8> : RouteKernel<kMaxExperts / kWarpSize>;
  queue.Launch(kernel, {dim3(CeilDiv(params.rows.count, kBlockRows)), kThreads, sizeof(Scores)}, params);
}

}  // namespace winnow::cuda
