// Products of many rows, which arithmetic bounds. A block stages 64 rows of activations in shared memory for all its
// warps, and each warp walks the whole length of its own two tiles.

#include "device/cuda/kernels/product.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = kWideWarps * kWarpSize;
constexpr int kRowTiles = kWideRows / kMmaRows;
constexpr int kRowChunks = kUnitCols * sizeof(Bf16) / 16;
constexpr int kThreadChunks = kWideRows * kRowChunks / kThreads;

using Sums = float[kWideWarpTiles][kRowTiles][4];

template <typename Format>
struct Stages {
  static constexpr size_t kStageBytes =
      sizeof(uint4) * kWideRows * kRowChunks +
      kWideTiles * (sizeof(uint4) * Format::kPieces * kWarpSize + Format::kRecordBytes);
  static constexpr int kCount = std::min<int>(kWideSharedBytes / kStageBytes, 6);

  uint4 inputs[kCount][kWideRows][kRowChunks];
  WeightRing<Format, kWideWarpTiles, kCount> weights[kWideWarps];

  // Odd rows swap their halves, so that the two rows which eight lanes read together use different banks.
  __device__ uint4& Input(int stage, int row, int chunk) { return inputs[stage][row][chunk ^ (row % 2 * 4)]; }
};

template <typename Format>
__device__ void MultiplyUnit(const WeightCursor<Format, kWideWarpTiles>& cursor, int unit, Stages<Format>& stages,
                             int row_tiles, Sums& sums) {
  using Weights = typename WeightCursor<Format, kWideWarpTiles>::Weights;
  // Tiles share the loads of their inputs, unless their weights are split, which leaves registers for only one.
  constexpr int kTogether = std::is_same_v<Weights, SplitOperands> ? 1 : kWideWarpTiles;
  const int stage = unit % Stages<Format>::kCount;
#pragma unroll
  for (int first = 0; first < kWideWarpTiles; first += kTogether) {
    Weights weights[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) weights[i] = cursor.Read(unit, stages.weights[Warp()], stage, first + i);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      // Coarsely, so that the products in between can overlap.
      if ((r == 2 || r == 4) && r >= row_tiles) break;
      const int row = r * kMmaRows + Lane() / 4;
      const UnitInput x = {stages.Input(stage, row, Lane() % 4), stages.Input(stage, row, Lane() % 4 + 4)};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) weights[i].MultiplyAdd(x, sums[first + i][r]);
    }
  }
}

// Leaves its results in `turned`, which lies over the stages.
template <typename Format>
__device__ void Multiply(const ProductBlock& block, const int* input_rows, int first_tile, int row_tiles,
                         SumTile* turned) {
  constexpr int kStages = Stages<Format>::kCount;
  static_assert(sizeof(Stages<Format>) <= kWideSharedBytes);
  auto& stages = *reinterpret_cast<Stages<Format>*>(DynamicShared());
  const Product& product = block.product;
  const int units = product.weights.units;

  const int chunk = static_cast<int>(threadIdx.x) % kRowChunks;
  const auto row_of = [](int i) { return static_cast<int>(i * kThreads + threadIdx.x) / kRowChunks; };
  const Bf16* rows[kThreadChunks];
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) rows[i] = block.Input(input_rows[row_of(i)], 0);

  WeightCursor<Format, kWideWarpTiles> cursor(product.weights, block.MatrixIndex(), first_tile, 0);
  const auto fetch = [&](int unit) {
    const int stage = unit % kStages;
    cursor.Fetch(unit, unit < units, stages.weights[Warp()], stage);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      CopyAsyncIf(unit < units && rows[i] != nullptr, &stages.Input(stage, row_of(i), chunk),
                  reinterpret_cast<const uint4*>(rows[i]) + unit * kRowChunks + chunk);
    }
    CommitCopies();
  };

  for (int unit = 0; unit < kStages - 1; ++unit) fetch(unit);
  Sums totals = {};
  for (int unit = 0; unit < units;) {
    Sums sums = {};
    for (const int end = min(unit + CeilDiv(units, product.splits), units); unit < end; ++unit) {
      AwaitCopies<kStages - 2>();
      __syncthreads();
      fetch(unit + kStages - 1);
      MultiplyUnit(cursor, unit, stages, row_tiles, sums);
    }
#pragma unroll
    for (int i = 0; i < kWideWarpTiles * kRowTiles * 4; ++i) (&totals[0][0][0])[i] += (&sums[0][0][0])[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kWideWarpTiles * kRowTiles; ++i) turned[i].Write(totals[i % kWideWarpTiles][i / kWideWarpTiles]);
  __syncwarp();
}

__global__ __launch_bounds__(kThreads, 2) void WideProductKernel(const __grid_constant__ ProductList list) {
  __shared__ RowEnding endings[kWideRows];
  __shared__ int input_rows[kWideRows];
  AwaitPredecessor();
  const ProductBlock block = FindBlock(list, blockIdx.x, /*rows_first=*/false);
  if (block.MatrixIndex() < 0) return;

  int outputs[kWideRows / kWideWarps];
#pragma unroll
  for (int i = 0; i < kWideRows / kWideWarps; ++i) outputs[i] = block.OutputRow(kWideRows, i * kWideWarps + Warp());
  PrepareEndings(block, outputs, endings + Warp(), kWideWarps);
  if (threadIdx.x < kWideRows) input_rows[threadIdx.x] = block.InputRow(block.OutputRow(kWideRows, threadIdx.x));
  const int rows = __syncthreads_count(threadIdx.x < kWideRows && input_rows[threadIdx.x] >= 0);
  const int row_tiles = CeilDiv(rows, int{kMmaRows});
  const int first_tile = block.tile_block * kWideTiles + Warp() * kWideWarpTiles;
  SumTile* turned = reinterpret_cast<SumTile*>(DynamicShared()) + Warp() * kWideWarpTiles * kRowTiles;
  WithDecoder<Decoders::kAll>(block.product.weights.decoder, [&]<typename Format>(std::type_identity<Format>) {
    Multiply<Format>(block, input_rows, first_tile, row_tiles, turned);
  });
  for (int i = 0; i < kWideWarpTiles * row_tiles; ++i) {
    const int tile = first_tile + i % kWideWarpTiles;
    if (tile >= block.product.weights.tiles) continue;
    StoreTile(block, tile, endings[i / kWideWarpTiles * kMmaRows + Lane() / 4], turned[i].Read());
  }
}

}  // namespace

void LaunchWideProducts(Queue& queue, const ProductList& list) {
  queue.Launch(WideProductKernel, {dim3(list.blocks), kThreads, kWideSharedBytes}, list);
}

}  // namespace winnow::cuda
