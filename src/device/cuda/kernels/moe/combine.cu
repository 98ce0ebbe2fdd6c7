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

// The grid is [rows, parts of a row], and a thread has kQuads times four columns of up to kTerms outputs. The kernel
// before it, a GEMM, writes nothing that is read before the wait.
template <int kTerms, int kQuads>
__global__ __launch_bounds__(kThreads) void MoeCombineKernel(const __grid_constant__ Params params) {
  const int width = params.hidden.normed.width;
  const int count = params.experts_per_token;
  const auto col = [&](int i) { return static_cast<int>((blockIdx.y * kQuads + i) * kThreads + threadIdx.x) * 4; };
  const auto row = [&](int i) { return col(i) < width ? static_cast<int>(blockIdx.x) : -1; };
  const float weight = Lane() < count ? __ldcg(params.weights + blockIdx.x * count + Lane()) : 1;
  HiddenStore stores[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) stores[i] = {params.hidden, params.next_norm, params.add, row(i), col(i)};
  const Bf16* outputs = params.outputs + int64_t{blockIdx.x} * (count + 1) * width;
  ReleaseSuccessor();  // Until it has waited, the next operation reads only weights and residual streams.
  AwaitPredecessor();

  uint2 values[kQuads][kTerms];
#pragma unroll
  for (int i = 0; i < kQuads * kTerms; ++i) {
    const Bf16* from = outputs + i % kTerms * width + min(col(i / kTerms), width - 4);
    values[i / kTerms][i % kTerms] =
        i % kTerms < count + params.shared ? *reinterpret_cast<const uint2*>(from) : uint2{};
  }
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    float4 sum = {};
#pragma unroll
    for (int j = 0; j < kTerms; ++j) sum = Fma(UnpackBf16(values[i][j]), __shfl_sync(kAllLanes, weight, j), sum);
    stores[i](sum);
  }
  if (params.counts == nullptr || blockIdx.x + blockIdx.y > 0) return;
  for (int i = threadIdx.x; i < kMaxChainedGroups; i += kThreads) params.counts[i] = 0;
}

template <int kTerms, int kQuads>
void Launch(Stream& stream, const Params& params) {
  const int parts = CeilDiv(params.hidden.normed.width, 4 * kQuads * kThreads);
  stream.Launch(MoeCombineKernel<kTerms, kQuads>, {dim3(params.rows, parts), kThreads}, params);
}

}  // namespace

void LaunchMoeCombine(Stream& stream, const MoeCombineParams& params, const Bf16* outputs, unsigned* counts) {
  // With many rows, the rate at which blocks start would bound it.
  const bool many = params.rows > kMaxExactRows;
  const auto launch = params.experts_per_token == 0 && many     ? Launch<1, 4>
                      : params.experts_per_token >= kUsualTerms ? Launch<kMaxExpertsPerToken + 1, 1>
                      : many                                    ? Launch<kUsualTerms, 2>
                                                                : Launch<kUsualTerms, 1>;
  launch(stream, {params, outputs, counts});
}

}  // namespace winnow::cuda
