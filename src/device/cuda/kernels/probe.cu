#include "device/cuda/kernels/common/ptx_sm90.cuh"
#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/probe.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockWords = kThreads * 8;

struct Params {
  const uint4* words;
  int count;
  uint32_t* sink;
};

__global__ __launch_bounds__(kThreads) void ReadKernel(const Params params) {
  AwaitPredecessor();
  const int first = blockIdx.x * kBlockWords;
  uint32_t digest = 0;
  Sweep(
      first + threadIdx.x, min(first + kBlockWords, params.count), kThreads,
      [&](int i) { return __ldcs(params.words + i); },
      [&](int, uint4 word) { digest ^= word.x ^ word.y ^ word.z ^ word.w; });
  if (digest == 0x9E3779B9U) *params.sink = digest;  // Keeps the loads from being optimised away.
}

// Its bound tells the host what the code that this GPU loads was compiled for.
__global__ __launch_bounds__(WINNOW_HOPPER ? kWarpgroupThreads : kWarpSize) void TargetKernel(Params) {}

}  // namespace

bool HasKernelsForCurrentGpu() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, ReadKernel) == cudaSuccess;
}

bool HasWarpgroupKernelsForCurrentGpu() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, TargetKernel) == cudaSuccess &&
         attributes.maxThreadsPerBlock == kWarpgroupThreads;
}

void LaunchRead(Stream& stream, const std::byte* memory, size_t bytes, std::byte* sink) {
  const Params params = {reinterpret_cast<const uint4*>(memory), static_cast<int>(bytes / sizeof(uint4)),
                         reinterpret_cast<uint32_t*>(sink)};
  stream.Launch(ReadKernel, {dim3(CeilDiv(params.count, kBlockWords)), kThreads}, params);
}

}  // namespace winnow::cuda
