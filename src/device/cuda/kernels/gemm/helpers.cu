// The small kernels that go before or after a product.

#include "device/cuda/kernels/gemm/common.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = kMmaRows;
constexpr int kThreads = kWarps * kWarpSize;

struct RowScalesParams {
  ProductInput input;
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
__global__ __launch_bounds__(kThreads) void AddPartsKernel(const __grid_constant__ ProductList list) {
  __shared__ RowEnding endings[kMmaRows];
  __shared__ SumTile turned[kWarps];
  const ProductBlock block = FindBlock(list, blockIdx.x, /*rows_first=*/false);
  const Product& product = block.product;
  const RowEnding ending = EndingOf(block, block.OutputRow(kMmaRows, Warp()));
  if (Lane() == 0) endings[Warp()] = ending;
  __syncthreads();
  AwaitPredecessor();
  const int tile = block.tile_block * kWarps + Warp();
  if (tile >= product.weights.tiles) return;

  const float4* first = PartialSums(product, block.batch, tile, block.group);
  float4 parts[kNarrowWarps];
#pragma unroll
  for (int i = 0; i < kNarrowWarps; ++i) parts[i] = i < product.parts ? first[i * kWarpSize] : float4{};
  float4 total = {};
#pragma unroll
  for (const float4& part : parts) total = total + part;
  StoreSums(block, tile, endings[Lane() / 4], total, turned[Warp()]);
}

}  // namespace

void LaunchRowScales(Queue& queue, const Product& product, float* scales) {
  queue.Launch(RowScalesKernel, {dim3(CeilDiv(product.rows, kWarps)), kThreads},
               RowScalesParams{product.input, product.rows, scales});
}

void LaunchAddParts(Queue& queue, const ProductList& parts) {
  ProductList list;
  for (const ProductList::Entry& entry : std::span(parts.entries, parts.count)) {
    list.Add(entry.product, CeilDiv(entry.product.weights.tiles, kWarps), kMmaRows);
  }
  queue.Launch(AddPartsKernel, {dim3(list.blocks), kThreads}, list);
}

}  // namespace winnow::cuda
