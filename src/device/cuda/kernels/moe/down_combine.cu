// The experts' down GEMMs and their weighted sum, for few rows of narrow experts.

#include <algorithm>

#include "device/cuda/kernels/gemm/skinny.cuh"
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

// A block makes one tile of outputs, and its warps take the jobs in turn. Routing is two kernels back, so they know
// their first weights before they wait.
template <Dequantizers kSet>
__global__ __launch_bounds__(kMaxDownWarps* kWarpSize, kSet == Dequantizers::kLean ? 4 : 1) void DownCombineKernel(
    const __grid_constant__ DownCombineParams params) {
  const MoeCombineParams& weighted_sum = params.weighted_sum;
  const int tile = blockIdx.x;
  const int warp = UniformWarp();
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  const int warp_bytes = static_cast<int>(SkinnyWarpBytes(weighted_sum.rows));
  auto* outputs = reinterpret_cast<Bf16(*)[kTileRows]>(DynamicShared() + warps * warp_bytes);  // [pairs]
  // The first warp's sum will need these. They are older than the kernel before this one.
  __shared__ float weights_of[kMmaRows * kMaxExpertsPerToken];
  __shared__ HiddenInputs epilogue_rows[kWarpSize];
  const int row = Lane() / 4 < weighted_sum.rows ? Lane() / 4 : -1;
  const int col = Lane() % 4 * 4;
  if (warp == warps - 1) {
    epilogue_rows[Lane()] =
        LoadHidden(weighted_sum.hidden, weighted_sum.next_norm, weighted_sum.add, row, tile * kTileRows + col);
    for (int i = Lane(); i < weighted_sum.rows * weighted_sum.experts_per_token; i += kWarpSize)
      weights_of[i] = __ldcg(weighted_sum.weights + i);
  }

  Job next = FindJob(params, warp);
  for (int index = warp; __all_sync(kAllLanes, next.matrix >= 0); index += warps) {
    const Job job = next;
    next = FindJob(params, index + warps);
    const PackedMatrix& weights = __all_sync(kAllLanes, job.shared) ? params.shared : params.experts;
    float sums[1][4] = {};
    WithDequantizer<kSet>(weights, [&]<typename Format>(std::type_identity<Format>) {
      WarpGemm<Format, 1> stream(DynamicShared() + warp * warp_bytes, weighted_sum.rows, weights, job.matrix, tile, 0,
                                 weights.units,
                                 job.pair >= 0 ? params.inner + int64_t{job.pair} * params.inner_stride : nullptr);
      stream.StartWeights();
      AwaitPredecessor();
      stream.StartInputs();
      stream.Run(sums);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int owner = __shfl_sync(kAllLanes, job.pair, (Lane() % 4 * 2 + i % 2) * 4);
      if (owner >= 0) outputs[owner][Lane() / 4 + i / 2 * 8] = ToBf16(sums[0][i] * MissingFactor(weights.dequantizer));
    }
  }
  AwaitPredecessor();  // For the warps that had no job.
  __syncthreads();

  if (warp > 0) return;

  const int count = weighted_sum.experts_per_token;
  const int first = max(row, 0) * (count + 1);
  float4 sum = {};
#pragma unroll 8
  for (int j = 0; j < count; ++j) sum = Fma(Load4(&outputs[first + j][col]), weights_of[max(row, 0) * count + j], sum);
  if (weighted_sum.shared) sum = sum + Load4(&outputs[first + count][col]);
  StoreHidden(weighted_sum.hidden, epilogue_rows[Lane()], weighted_sum.add, row, tile * kTileRows + col, sum);
}

}  // namespace

void LaunchDownCombine(Stream& stream, const DownCombineParams& params) {
  const int pairs = params.weighted_sum.rows * (params.weighted_sum.experts_per_token + 1);
  const int warps = std::clamp(pairs, 1, kMaxDownWarps);
  const int blocks = params.experts.tiles;
  const Grid grid = {dim3(blocks), warps * kWarpSize,
                     SpreadSharedBytes(stream.gpu(), blocks, DownSharedBytes(warps, params.weighted_sum.rows, pairs))};
  const bool lean = !SplitsWeights(params.experts.dequantizer) && !SplitsWeights(params.shared.dequantizer);
  stream.Launch(lean ? DownCombineKernel<Dequantizers::kLean> : DownCombineKernel<Dequantizers::kAll>, grid, params);
}

}  // namespace winnow::cuda
