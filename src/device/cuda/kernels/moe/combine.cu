// The weighted sum of each row's experts.

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 128;

struct Params : MoeCombineParams {
  const Bf16* outputs;
  unsigned* counts;
};

// The grid is [rows, parts of a row]. The kernel before it, a GEMM, writes nothing that is read before the wait.
__global__ __launch_bounds__(kThreads) void MoeCombineKernel(const __grid_constant__ Params params) {
  const int width = params.hidden.normed.width;
  const int count = params.experts_per_token;
  const int col = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 4;
  const int row = col < width ? static_cast<int>(blockIdx.x) : -1;
  const float weight = Lane() < count ? __ldcg(params.weights + blockIdx.x * count + Lane()) : 1;
  const HiddenInputs epilogue_args = LoadHidden(params.hidden, params.next_norm, params.add, row, col);
  const Bf16* outputs = params.outputs + int64_t{blockIdx.x} * (count + 1) * width + min(col, width - 4);
  ReleaseSuccessor();  // Of the next operation, which reads only weights until it has waited.
  AwaitPredecessor();

  uint2 values[kMaxExpertsPerToken + 1];
#pragma unroll
  for (int j = 0; j <= kMaxExpertsPerToken; ++j) {
    values[j] = j < count + params.shared ? *reinterpret_cast<const uint2*>(outputs + j * width) : uint2{};
  }
  float4 sum = {};
#pragma unroll
  for (int j = 0; j <= kMaxExpertsPerToken; ++j)
    sum = Fma(UnpackBf16(values[j]), __shfl_sync(kAllLanes, weight, j), sum);
  StoreHidden(params.hidden, epilogue_args, params.add, row, col, sum);
  if (params.counts == nullptr || blockIdx.x + blockIdx.y > 0) return;
  for (int i = threadIdx.x; i < kMaxChainedGroups; i += kThreads) params.counts[i] = 0;
}

}  // namespace

void LaunchMoeCombine(Stream& stream, const MoeCombineParams& params, const Bf16* outputs, unsigned* counts) {
  stream.Launch(MoeCombineKernel, {dim3(params.rows, CeilDiv(params.hidden.normed.width, 4 * kThreads)), kThreads},
                Params{params, outputs, counts});
}

}  // namespace winnow::cuda
