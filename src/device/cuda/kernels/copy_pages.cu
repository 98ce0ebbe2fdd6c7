#include <algorithm>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/copy_pages.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kBlockBytes = 128 << 10;  // More than a page of any KV cache has in one array.
constexpr size_t kMaxArrays = 128;         // As many as a kernel's parameters have room for.

struct Params {
  struct Part {
    CacheArray array;
    std::byte* packed;  // Where it starts in the first packed page.
  };

  Part parts[kMaxArrays];
  const int32_t* pages;
  size_t packed_bytes;
  bool unpacks;
};

// The grid is [pages, arrays, shares of an array].
__global__ __launch_bounds__(kThreads) void CopyPagesKernel(const __grid_constant__ Params params) {
  AwaitPredecessor();
  const auto& [array, first] = params.parts[blockIdx.y];
  auto* const cached = reinterpret_cast<uint4*>(array.pages + params.pages[blockIdx.x] * array.page_bytes);
  auto* const packed = reinterpret_cast<uint4*>(first + blockIdx.x * params.packed_bytes);
  const uint4* const from = params.unpacks ? packed : cached;
  uint4* const to = params.unpacks ? cached : packed;
  Sweep(
      blockIdx.z * kThreads + threadIdx.x, array.page_bytes / sizeof(uint4), gridDim.z * kThreads,
      [&](int i) { return from[i]; }, [&](int i, uint4 values) { to[i] = values; });
}

}  // namespace

void LaunchCopyPages(Stream& stream, const CopyPagesOp& op) {
  Params params = {.pages = op.pages, .packed_bytes = PackedBytes(op.arrays), .unpacks = op.unpacks};
  std::byte* packed = op.packed;
  for (size_t first = 0; first < op.arrays.size(); first += kMaxArrays) {
    const size_t count = std::min(kMaxArrays, op.arrays.size() - first);
    size_t largest = 0;
    for (size_t i = 0; i < count; ++i) {
      largest = std::max(largest, op.arrays[first + i].page_bytes);
      params.parts[i] = {op.arrays[first + i], packed};
      packed += op.arrays[first + i].page_bytes;
    }
    stream.Launch(CopyPagesKernel, {dim3(op.count, count, CeilDiv(largest, kBlockBytes)), kThreads}, params);
  }
}

}  // namespace winnow::cuda
