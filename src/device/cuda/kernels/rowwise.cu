#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/rowwise.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 256;

// The grid is [rows, parts of a row].
__global__ __launch_bounds__(kThreads) void GatherKernel(const __grid_constant__ GatherOp op) {
  AwaitPredecessor();
  const int width = op.out.normed.width;
  const int row = blockIdx.x;
  const int col = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 4;
  const int source = op.index != nullptr ? op.index[row] : row;
  const float4 values = source >= 0 && col < width ? Load4(op.source + int64_t{source} * width + col) : float4{};
  HiddenStore(op.out, op.next_norm, /*add=*/false, col < width ? row : -1, col).Replace(values);
}

// A block takes a line.
__global__ __launch_bounds__(kThreads) void TransposeKernel(const __grid_constant__ TransposeOp op) {
  AwaitPredecessor();
  const int64_t line = blockIdx.x;
  const auto* from = reinterpret_cast<const uint4*>(op.from + line * op.width);
  auto* to = reinterpret_cast<uint4*>(op.to + (line % op.inner * op.outer + line / op.inner) * op.width);
  Sweep(
      threadIdx.x, op.width * sizeof(Bf16) / sizeof(uint4), blockDim.x, [&](int i) { return from[i]; },
      [&](int i, uint4 values) { to[i] = values; });
}

constexpr int kJoinThreads = 1024;

// The grid is [rows, the two halves].
__global__ __launch_bounds__(kJoinThreads) void JoinDraftInputKernel(const __grid_constant__ JoinDraftInputOp op) {
  const int width = op.state.width;
  const bool is_state = (blockIdx.y == 0) == op.state_first;
  const float* weights = is_state ? op.state_norm : op.embedding_norm;
  if (threadIdx.x * 32 < width) PrefetchToL2(weights + threadIdx.x * 32);
  AwaitPredecessor();
  const int row = blockIdx.x;
  if (op.rows.slot[row] < 0) return;

  const Bf16* from =
      is_state ? op.state.values + int64_t{row} * width : op.embedding + int64_t{op.rows.token[row]} * width;
  float first_scale = is_state && op.state.squares != nullptr ? InverseRms(op.state, row) : 1;
  if (!is_state && op.zero_first_embedding && op.rows.position[row] == 0) first_scale = 0;

  float squares = 0;
  for (int col = threadIdx.x * 4; col < width; col += kJoinThreads * 4) {
    const float4 values = Load4(from + col) * first_scale;
    squares += Sum(values * values);
  }
  const float scale = rsqrtf(BlockReduce(squares, 0.0F, Add{}) / static_cast<float>(width) + op.state.epsilon);
  Bf16* to = op.out + (int64_t{row} * 2 + blockIdx.y) * width;
  for (int col = threadIdx.x * 4; col < width; col += kJoinThreads * 4) {
    Store4(to + col, Load4(from + col) * first_scale * scale * Load4(weights + col));
  }
}

template <typename Op>
struct Bookkeeping {
  Op op;
  int count;
};

template <typename Op>
__global__ __launch_bounds__(kWarpSize) void BookkeepingKernel(const __grid_constant__ Bookkeeping<Op> params) {
  AwaitPredecessor();
  const int i = blockIdx.x * kWarpSize + threadIdx.x;
  if (i < params.count) params.op.Run(i);
}

template <typename Op>
void LaunchBookkeeping(Stream& stream, const Op& op, int count) {
  stream.Launch(BookkeepingKernel<Op>, {dim3(CeilDiv(count, kWarpSize)), kWarpSize}, Bookkeeping<Op>{op, count});
}

}  // namespace

void LaunchRowwise(Stream& stream, const GatherOp& op) {
  stream.Launch(GatherKernel, {dim3(op.rows, CeilDiv(op.out.normed.width, 4 * kThreads)), kThreads}, op);
}

void LaunchRowwise(Stream& stream, const TransposeOp& op) {
  stream.Launch(TransposeKernel, {dim3(op.outer * op.inner), kThreads / 2}, op);
}

void LaunchRowwise(Stream& stream, const JoinDraftInputOp& op) {
  stream.Launch(JoinDraftInputKernel, {dim3(op.rows.count, 2), kJoinThreads}, op);
}

void LaunchRowwise(Stream& stream, const PrepareInputsOp& op) { LaunchBookkeeping(stream, op, op.rows.count); }
void LaunchRowwise(Stream& stream, const AcceptOp& op) { LaunchBookkeeping(stream, op, op.count); }
void LaunchRowwise(Stream& stream, const AppendDraftsOp& op) { LaunchBookkeeping(stream, op, op.draft_rows.count); }

}  // namespace winnow::cuda
