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
  StoreHidden(params.hidden, params.next_norm, /*add=*/true, row, col, sum);
}

// A block makes one tile of outputs. Its warps take the shared expert's groups of rows and the routed ones in turn.
// Routing is two kernels back, so they know their first weights before they wait.
__global__ __launch_bounds__(kMaxDownWarps* kWarpSize,
                             3) void ExpertsDownKernel(const __grid_constant__ ExpertsDownParams params) {
  const MixParams& mix = params.mix;
  const int tile = blockIdx.x;
  const int warp = UniformWarp();
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  const int pairs_per_row = mix.experts_per_token + 1;
  const int shared_groups = mix.shared ? CeilDiv(mix.rows, int{kMmaRows}) : 0;
  auto* outputs = reinterpret_cast<Bf16(*)[kTileRows]>(DynamicShared() + warps * kRingBytes);  // [pairs]
  if (threadIdx.x == 0) PrefetchToL2(mix.next_norm + tile * kTileRows);

  for (int job = warp; job < shared_groups + params.groups.capacity; job += warps) {
    const int group = job - shared_groups;
    const PackedMatrix& weights = group < 0 ? params.shared : params.experts;
    const int row = job * kMmaRows + Lane() / 4;
    const int shared_pair = row < mix.rows ? (row + 1) * pairs_per_row - 1 : -1;
    const int pair = group < 0 ? shared_pair : __ldcg(params.groups.pairs + group * kMmaRows + Lane() / 4);
    const int matrix = group < 0 ? 0 : __ldcg(params.groups.expert + group);
    if (matrix < 0) break;

    float sums[1][1][4] = {};
    WithDecoder(weights.format, [&]<typename Decoder>(Decoder) {
      WarpProduct<Decoder, 1, 1> stream(DynamicShared() + warp * kRingBytes, weights, matrix, tile, 0, weights.units);
      AwaitPredecessor();
      stream.SetInput(0, pair >= 0 ? params.inner + int64_t{pair} * params.inner_stride : nullptr);
      stream.Run(sums);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int owner = __shfl_sync(kAllLanes, pair, (Lane() % 4 * 2 + i % 2) * 4);
      if (owner >= 0) outputs[owner][Lane() / 4 + i / 2 * 8] = ToBf16(sums[0][0][i]);
    }
  }
  AwaitPredecessor();  // For the warps that had no group.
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
  const int warps = std::min(pairs, kMaxDownWarps);
  queue.Launch(ExpertsDownKernel, {dim3(params.experts.tiles), warps * kWarpSize, DownSharedBytes(warps, pairs)},
               params);
}

void LaunchMix(Queue& queue, const MixParams& params, const Bf16* outputs) {
  const dim3 blocks(params.rows, CeilDiv(params.hidden.normed.width, 4 * kMixThreads));
  queue.Launch(MixKernel, {blocks, kMixThreads}, MixKernelParams{params, outputs});
}

}  // namespace winnow::cuda
