// The experts' down products and their weighted sum.

#include <algorithm>

#include "device/cuda/kernels/experts.h"
#include "device/cuda/kernels/narrow_product.cuh"

namespace winnow::cuda {
namespace {

// Adds four outputs of a row's pairs, which lie `stride` apart, to the residual stream. See StoreHidden for who calls.
__device__ void Mix(const MixParams& params, int row, int col, const Bf16* outputs, int stride) {
  float4 sum = {};
  if (row >= 0) {
    const int count = params.experts_per_token;
#pragma unroll 8
    for (int j = 0; j < count; ++j) sum = Fma(Load4(outputs + j * stride), params.weights[row * count + j], sum);
    if (params.shared) sum = sum + Load4(outputs + count * stride);
  }
  StoreHidden(params.hidden, params.next_norm, params.add, row, col, sum);
}

// One expert's product for up to kMmaRows rows: first the shared expert's, then the routed groups.
struct Job {
  bool shared = false;
  int matrix = -1;  // -1 after the last job.
  int pair = -1;    // Of row lane / 4.
};

__device__ Job FindJob(const ExpertsDownParams& params, int index) {
  const MixParams& mix = params.mix;
  const int group = index - (mix.shared ? CeilDiv(mix.rows, int{kMmaRows}) : 0);
  if (group >= params.groups.capacity) return {};
  if (group >= 0) {
    return {false, __ldcg(params.groups.expert + group), __ldcg(params.groups.pairs + group * kMmaRows + Lane() / 4)};
  }
  const int row = index * kMmaRows + Lane() / 4;
  return {true, 0, row < mix.rows ? (row + 1) * (mix.experts_per_token + 1) - 1 : -1};
}

// A block makes one tile of outputs, and its warps take the jobs in turn. Routing is two kernels back, so they know
// their first weights before they wait.
template <Decoders kSet>
__global__ __launch_bounds__(kMaxDownWarps* kWarpSize, kSet == Decoders::kLean ? 4 : 1) void ExpertsDownKernel(
    const __grid_constant__ ExpertsDownParams params) {
  const MixParams& mix = params.mix;
  const int tile = blockIdx.x;
  const int warp = UniformWarp();
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  const int pairs_per_row = mix.experts_per_token + 1;
  const int staged_rows = min(mix.rows, kMmaRows);
  const int warp_bytes = static_cast<int>(NarrowWarpBytes(1, staged_rows));
  auto* outputs = reinterpret_cast<Bf16(*)[kTileRows]>(DynamicShared() + warps * warp_bytes);  // [pairs]
  if (threadIdx.x == 0) PrefetchToL2(mix.next_norm + tile * kTileRows);

  Job next = FindJob(params, warp);
  for (int index = warp; __all_sync(kAllLanes, next.matrix >= 0); index += warps) {
    const Job job = next;
    next = FindJob(params, index + warps);
    const PackedMatrix& weights = __all_sync(kAllLanes, job.shared) ? params.shared : params.experts;
    float sums[1][1][4] = {};
    WithDecoder<kSet>(weights.decoder, [&]<typename Format>(std::type_identity<Format>) {
      WarpProduct<Format, 1, 1> stream(DynamicShared() + warp * warp_bytes, staged_rows, weights, job.matrix, tile, 0,
                                       weights.units);
      AwaitPredecessor();
      stream.SetInputs({job.pair >= 0 ? params.inner + int64_t{job.pair} * params.inner_stride : nullptr});
      stream.Run(sums);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int owner = __shfl_sync(kAllLanes, job.pair, (Lane() % 4 * 2 + i % 2) * 4);
      if (owner >= 0) outputs[owner][Lane() / 4 + i / 2 * 8] = ToBf16(sums[0][0][i]);
    }
  }
  AwaitPredecessor();  // For the warps that had no job.
  __syncthreads();

  for (int first = warp * kMmaRows; first < mix.rows; first += warps * kMmaRows) {
    const int row = first + Lane() / 4;
    const int col = Lane() % 4 * 4;
    Mix(mix, row < mix.rows ? row : -1, tile * kTileRows + col, &outputs[row * pairs_per_row][col], kTileRows);
  }
}

struct MixKernelParams {
  MixParams mix;
  const Bf16* outputs;
};

constexpr int kMixThreads = 256;

__global__ __launch_bounds__(kMixThreads) void MixKernel(const __grid_constant__ MixKernelParams params) {
  AwaitPredecessor();
  const int width = params.mix.hidden.normed.width;
  const int row = blockIdx.x;
  const int col = static_cast<int>(blockIdx.y * kMixThreads + threadIdx.x) * 4;
  const Bf16* outputs = params.outputs + int64_t{row} * (params.mix.experts_per_token + 1) * width;
  Mix(params.mix, col < width ? row : -1, col, outputs + col, width);
}

}  // namespace

void LaunchExpertsDown(Queue& queue, const ExpertsDownParams& params) {
  const int pairs = params.mix.rows * (params.mix.experts_per_token + 1);
  const int staged_rows = std::min(params.mix.rows, kMmaRows);
  int warps = std::min(pairs, kMaxDownWarps);
  while (DownSharedBytes(warps, staged_rows, pairs) > kPortableDynamicBytes) --warps;
  const int blocks = params.experts.tiles;
  const Grid grid = {dim3(blocks), warps * kWarpSize,
                     SpreadSharedBytes(queue.gpu(), blocks, DownSharedBytes(warps, staged_rows, pairs))};
  const bool lean = !SplitsWeights(params.experts.decoder) && !SplitsWeights(params.shared.decoder);
  queue.Launch(lean ? ExpertsDownKernel<Decoders::kLean> : ExpertsDownKernel<Decoders::kAll>, grid, params);
}

void LaunchMix(Queue& queue, const MixParams& params, const Bf16* outputs) {
  const dim3 blocks(params.rows, CeilDiv(params.hidden.normed.width, 4 * kMixThreads));
  queue.Launch(MixKernel, {blocks, kMixThreads}, MixKernelParams{params, outputs});
}

}  // namespace winnow::cuda
