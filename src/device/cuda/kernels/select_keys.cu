#include "device/cuda/kernels/attention.h"
#include "device/cuda/kernels/select.cuh"

namespace winnow::cuda {
namespace {

__global__ __launch_bounds__(kSelectThreads) void SelectKeysKernel(const __grid_constant__ SelectKeysOp op) {
  AwaitPredecessor();
  const int row = blockIdx.x;
  const int count = op.rows.slot[row] < 0 ? 0 : op.rows.position[row] + 1;
  int32_t* selection = op.selection + int64_t{row} * op.top_k;
  if (count <= op.top_k) {
    for (int i = threadIdx.x; i < op.top_k; i += kSelectThreads) selection[i] = i < count ? i : -1;
    return;
  }
  const float* scores = op.scores + int64_t{row} * op.stride;
  SelectLargest(
      count, op.top_k, [&](int i) { return OrderedKey(scores[i]); },
      [&](int rank, int position) { selection[rank] = position; });
}

}  // namespace

void LaunchSelectKeys(Queue& queue, const SelectKeysOp& op) {
  queue.Launch(SelectKeysKernel, {dim3(op.rows.count), kSelectThreads}, op);
}

}  // namespace winnow::cuda
