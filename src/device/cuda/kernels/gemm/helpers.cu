// The small kernels that go before or after a GEMM.

#include "device/cuda/kernels/gemm/common.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = kMmaRows;
constexpr int kThreads = kWarps * kWarpSize;

struct RowScalesParams {
  GemmInput input;
  int rows;
  float* scales;
};

// Every job would otherwise read its rows' squares, which are an eighth as large as the rows.
__global__ __launch_bounds__(kThreads) void RowScalesKernel(const RowScalesParams params) {
  AwaitPredecessor();
  const int row = blockIdx.x * kWarps + Warp();
  if (row >= params.rows) return;
  const float scale = InverseRms(params.input.x, params.input.index != nullptr ? params.input.index[row] : row);
  if (Lane() == 0) params.scales[row] = scale;
}

// A block takes kMmaRows rows, and a warp one tile of them. The kernel before it writes only the partial sums.
__global__ __launch_bounds__(kThreads) void SplitKReduceKernel(const __grid_constant__ GemmList list) {
  __shared__ EpilogueRow epilogue_rows[kMmaRows];
  __shared__ SumTile turned[kWarps];
  const GemmBlock block = FindBlock(list, blockIdx.x, /*rows_first=*/false);
  const Gemm& gemm = block.gemm;
  const EpilogueRow epilogue_args = EpilogueRowOf(block, block.OutputRow(kMmaRows, Warp()));
  if (Lane() == 0) epilogue_rows[Warp()] = epilogue_args;
  __syncthreads();
  AwaitPredecessor();
  const int tile = block.tile_block * kWarps + Warp();
  if (tile >= gemm.weights.tiles) return;

  const float4* first = PartialSums(gemm, block.batch, tile, block.group);
  float4 parts[kSkinnyWarps];
#pragma unroll
  for (int i = 0; i < kSkinnyWarps; ++i) parts[i] = i < gemm.parts ? first[i * kWarpSize] : float4{};
  float4 total = {};
#pragma unroll
  for (const float4& part : parts) total = total + part;
  StoreSums(block, tile, epilogue_rows[Lane() / 4], total, turned[Warp()]);
}

}  // namespace

void LaunchRowScales(Stream& stream, const Gemm& gemm, float* scales) {
  stream.Launch(RowScalesKernel, {dim3(CeilDiv(gemm.rows, kWarps)), kThreads},
                RowScalesParams{gemm.input, gemm.rows, scales});
}

void LaunchSplitKReduce(Stream& stream, const GemmList& parts) {
  GemmList list;
  for (const GemmList::Entry& entry : std::span(parts.entries, parts.count)) {
    list.Add(entry.gemm, CeilDiv(entry.gemm.weights.tiles, kWarps), kMmaRows);
  }
  stream.Launch(SplitKReduceKernel, {dim3(list.blocks), kThreads}, list);
}

}  // namespace winnow::cuda
