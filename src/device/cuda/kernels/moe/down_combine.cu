// The experts' down GEMMs and their weighted sum, for few rows of narrow experts.

#include <algorithm>

#include "device/cuda/kernels/gemm/warp_gemm.cuh"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow::cuda {
namespace {

// One expert's GEMM: first the shared expert's, then the routed groups.
struct Job {
  bool shared = false;
  int matrix = -1;  // -1 after the last job.
  int pair = -1;    // Of row lane / 4.
};

__device__ Job FindJob(const DownCombineParams& params, int index) {
  const MoeCombineParams& weighted_sum = params.weighted_sum;
  const int group = index - weighted_sum.shared;
  const int row = Lane() / 4;
  if (group < 0) return {true, 0, row < weighted_sum.rows ? (row + 1) * (weighted_sum.experts_per_token + 1) - 1 : -1};
  if (group >= params.groups.capacity) return {};
  return {false, __ldcg(params.groups.expert + group), __ldcg(params.groups.pairs + group * kMmaRows + row)};
}

using TileOutputs = float[kTileRows];

// The warps take the jobs in turn. Routing is two kernels back, so they know their first weights before they wait.
template <Dequantizers kSet>
__device__ __forceinline__ void MultiplyExperts(const DownCombineParams& params, int warps, TileOutputs* outputs) {
  const int rows = params.weighted_sum.rows;
  const int warp = UniformWarp();
  Job next = FindJob(params, warp);
  for (int index = warp; __all_sync(kAllLanes, next.matrix >= 0); index += warps) {
    const Job job = next;
    next = FindJob(params, index + warps);
    const PackedMatrix& weights = __all_sync(kAllLanes, job.shared) ? params.shared : params.experts;
    const int owners[2] = {__shfl_sync(kAllLanes, job.pair, Lane() % 4 * 8),
                           __shfl_sync(kAllLanes, job.pair, Lane() % 4 * 8 + 4)};
    const float factor = MissingFactor(weights.dequantizer);
    float sums[1][4] = {};
    WithDequantizer<kSet>(weights, [&]<typename Format>(std::type_identity<Format>) {
      WarpGemm<Format, 1> stream(DynamicShared() + warp * SkinnyWarpBytes(rows), rows, weights, job.matrix, blockIdx.x,
                                 0, weights.units,
                                 job.pair >= 0 ? params.inner + int64_t{job.pair} * params.inner_stride : nullptr);
      stream.StartWeights(/*opened=*/false, params.starts_early && index == warp ? 1 : kMaxRingStages);
      AwaitPredecessor();
      stream.StartInputs();
      stream.Run(sums);
    });
    const float4 rounded = UnpackBf16(PackBf16(float4{sums[0][0], sums[0][1], sums[0][2], sums[0][3]} * factor));
    const float values[4] = {rounded.x, rounded.y, rounded.z, rounded.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (owners[i % 2] >= 0) outputs[owners[i % 2]][Lane() / 4 + i / 2 * 8] = values[i];
    }
    __syncwarp();
  }
  __syncthreads();
}

// The last warp gets ready meanwhile. All that it reads is older than the kernel before this one.
template <int kTerms>
__device__ __forceinline__ void AddExperts(const MoeCombineParams& params, const TileOutputs* outputs) {
  const int count = params.experts_per_token;
  const int row = min(Lane() / 4, params.rows - 1);
  const int col = Lane() % 4 * 4;
  const HiddenStore store(params.hidden, params.next_norm, params.add, row == Lane() / 4 ? row : -1,
                          blockIdx.x * kTileRows + col);
  float weights[kTerms];
#pragma unroll
  for (int j = 0; j < kTerms; ++j) weights[j] = j < count ? __ldcg(params.weights + row * count + j) : 1;
  const float* first = Opaque(&outputs[row * (count + 1)][col]);
  const int terms = count + params.shared;
  AwaitPredecessor();
  __syncthreads();

  float4 sum = {};
#pragma unroll
  for (int j = 0; j < kTerms; ++j) sum = Fma(j < terms ? Load4(first + j * kTileRows) : float4{}, weights[j], sum);
  store(sum);
}

// A block makes one tile of outputs.
template <Dequantizers kSet>
__global__ __launch_bounds__((kMaxDownWarps + 1) * kWarpSize,
                             kSet == Dequantizers::kLean
                                 ? 3
                                 : 1) void DownCombineKernel(const __grid_constant__ DownCombineParams params) {
  const MoeCombineParams& weighted_sum = params.weighted_sum;
  const int warps = static_cast<int>(blockDim.x) / kWarpSize - 1;
  auto* outputs = reinterpret_cast<TileOutputs*>(DynamicShared() + warps * SkinnyWarpBytes(weighted_sum.rows));
  if (UniformWarp() < warps) return MultiplyExperts<kSet>(params, warps, outputs);
  if (weighted_sum.experts_per_token < kUsualTerms) return AddExperts<kUsualTerms>(weighted_sum, outputs);
  AddExperts<kMaxExpertsPerToken + 1>(weighted_sum, outputs);
}

}  // namespace

void LaunchDownCombine(Stream& stream, const DownCombineParams& params) {
  const int pairs = params.weighted_sum.rows * (params.weighted_sum.experts_per_token + 1);
  const int warps = std::clamp(pairs, 1, kMaxDownWarps);
  const int blocks = params.experts.tiles;
  const Grid grid = {dim3(blocks), (warps + 1) * kWarpSize,
                     SpreadSharedBytes(stream.gpu(), blocks, DownSharedBytes(warps, params.weighted_sum.rows, pairs))};
  const bool lean = !SplitsWeights(params.experts.dequantizer) && !SplitsWeights(params.shared.dequantizer);
  stream.Launch(lean ? DownCombineKernel<Dequantizers::kLean> : DownCombineKernel<Dequantizers::kAll>, grid, params);
}

}  // namespace winnow::cuda
