// Products of many rows, which instruction issue bounds. A block stages its rows of activations in shared memory for
// all its warps, and each warp walks the whole length of its own two tiles. With half of the rows, registers suffice
// for twice the warps, which keeps a multiprocessor busier.

#include "device/cuda/kernels/product.cuh"

namespace winnow::cuda {
namespace {

constexpr int kRowChunks = kUnitCols * sizeof(Bf16) / 16;

template <typename Format, int kRows>
class WideBlock {
 public:
  static constexpr int kRowTiles = kRows / kMmaRows;

  __device__ WideBlock(const ProductBlock& block, const int* input_rows, int first_tile)
      : product_(block.product),
        shared_(*reinterpret_cast<Shared*>(DynamicShared())),
        cursor_(product_.weights, block.MatrixIndex(), first_tile, 0) {
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const Bf16* row = block.Input(input_rows[OwnRow(i)], 0);
      rows_[i] = reinterpret_cast<const uint4*>(row) + OwnChunk();
      row_units_[i] = row != nullptr ? product_.weights.units : 0;
    }
  }

  // Leaves its results in `turned`, which lies over the stages.
  __device__ void Multiply(int row_tiles, SumTile* turned) {
    const int units = product_.weights.units;
    for (int unit = 0; unit < kStages - 1; ++unit) Fetch(unit, unit);
    // These are seldom used. In registers they would leave none for one product to start while another runs.
    float4 totals[kWideWarpTiles * kRowTiles];
#pragma unroll 1
    for (float4& total : totals) total = {};
    for (int unit = 0, stage = 0, spent = kStages - 1; unit < units;) {
      Sums sums = {};
      for (const int end = min(unit + CeilDiv(units, product_.splits), units); unit < end; ++unit) {
        AwaitCopies<kStages - 2>();
        __syncthreads();
        Fetch(unit + kStages - 1, spent);
        MultiplyUnit(unit, stage, row_tiles, sums);
        spent = stage;
        stage = stage + 1 == kStages ? 0 : stage + 1;
      }
#pragma unroll
      for (int i = 0; i < kWideWarpTiles * kRowTiles; ++i) {
        const float* four = sums[i % kWideWarpTiles][i / kWideWarpTiles];
        if (i / kWideWarpTiles < row_tiles)
          totals[i] = Fma({four[0], four[1], four[2], four[3]}, MissingFactor(product_.weights.decoder), totals[i]);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < kWideWarpTiles * row_tiles; ++i)
      turned[i].Write({totals[i].x, totals[i].y, totals[i].z, totals[i].w});
    __syncwarp();
  }

 private:
  static constexpr int kWarps = WideWarps(kRows);
  static constexpr int kThreadChunks = kRows * kRowChunks / (kWarps * kWarpSize);
  static constexpr size_t kStageBytes =
      sizeof(uint4) * kRows * kRowChunks +
      kWarps * kWideWarpTiles * (sizeof(uint4) * Format::kPieces * kWarpSize + Format::kRecordBytes);
  static constexpr int kStages = std::min<int>(kWideSharedBytes / kStageBytes, 6);

  using Sums = float[kWideWarpTiles][kRowTiles][4];
  using Cursor = WeightCursor<Format, kWideWarpTiles>;

  struct Shared {
    uint4 inputs[kStages][kRows][kRowChunks];
    WeightRing<Format, kWideWarpTiles, kStages> weights[kWarps];

    // Odd rows swap their halves, so that the two rows which eight lanes read together use different banks.
    __device__ uint4& Input(int stage, int row, int chunk) { return inputs[stage][row][chunk ^ (row % 2 * 4)]; }
  };
  static_assert(sizeof(Shared) <= kWideSharedBytes && kStages >= 2);

  __device__ static int OwnChunk() { return static_cast<int>(threadIdx.x % kRowChunks); }
  __device__ static int OwnRow(int i) { return static_cast<int>((i * kWarps * kWarpSize + threadIdx.x) / kRowChunks); }

  __device__ void Fetch(int unit, int stage) {
    cursor_.Fetch(unit, unit < product_.weights.units, shared_.weights[Warp()], stage);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      CopyAsyncIf(unit < row_units_[i], &shared_.Input(stage, OwnRow(i), OwnChunk()), rows_[i] + unit * kRowChunks);
    }
    CommitCopies();
  }

  __device__ void MultiplyUnit(int unit, int stage, int row_tiles, Sums& sums) const {
    // Tiles share the loads of their inputs, unless their weights are split, which leaves registers for only one.
    constexpr int kTogether = std::is_same_v<typename Cursor::Weights, SplitOperands> ? 1 : kWideWarpTiles;
#pragma unroll
    for (int first = 0; first < kWideWarpTiles; first += kTogether) {
      typename Cursor::Weights weights[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) weights[i] = cursor_.Read(unit, shared_.weights[Warp()], stage, first + i);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        // Coarsely, so that the products in between can overlap.
        if (r >= 2 && r % (kRowTiles / 4) == 0 && r >= row_tiles) break;
        const int row = r * kMmaRows + Lane() / 4;
        const UnitInput x = {shared_.Input(stage, row, Lane() % 4), shared_.Input(stage, row, Lane() % 4 + 4)};
#pragma unroll
        for (int i = 0; i < kTogether; ++i) weights[i].MultiplyAdd(x, sums[first + i][r]);
      }
    }
  }

  const Product& product_;
  Shared& shared_;
  Cursor cursor_;
  const uint4* rows_[kThreadChunks];
  int row_units_[kThreadChunks];
};

template <Decoders kSet, int kRows>
__global__ __launch_bounds__(WideWarps(kRows) * kWarpSize,
                             2) void WideProductKernel(const __grid_constant__ ProductList list) {
  constexpr int kWarps = WideWarps(kRows);
  __shared__ RowEnding endings[kRows];
  __shared__ int input_rows[kRows];
  AwaitPredecessor();
  const ProductBlock block = FindBlock(list, blockIdx.x, /*rows_first=*/false);
  if (block.MatrixIndex() < 0) return;

  int outputs[kRows / kWarps];
#pragma unroll
  for (int i = 0; i < kRows / kWarps; ++i) outputs[i] = block.OutputRow(kRows, i * kWarps + Warp());
  PrepareEndings(block, outputs, endings + Warp(), kWarps);
  if (threadIdx.x < kRows) input_rows[threadIdx.x] = block.InputRow(block.OutputRow(kRows, threadIdx.x));
  const int rows = __syncthreads_count(threadIdx.x < kRows && input_rows[threadIdx.x] >= 0);
  const int row_tiles = CeilDiv(rows, int{kMmaRows});
  const int first_tile = (block.tile_block * kWarps + Warp()) * kWideWarpTiles;
  SumTile* turned = reinterpret_cast<SumTile*>(DynamicShared()) + Warp() * kWideWarpTiles * kRows / kMmaRows;
  WithDecoder<kSet>(block.product.weights, [&]<typename Format>(std::type_identity<Format>) {
    WideBlock<Format, kRows>(block, input_rows, first_tile).Multiply(row_tiles, turned);
  });
  for (int i = 0; i < kWideWarpTiles * row_tiles; ++i) {
    const int tile = first_tile + i % kWideWarpTiles;
    if (tile >= block.product.weights.tiles) continue;
    StoreTile(block, tile, endings[i / kWideWarpTiles * kMmaRows + Lane() / 4], turned[i].Read());
  }
}

}  // namespace

void LaunchWideProducts(Queue& queue, const ProductKernel& kernel, const ProductList& list) {
  queue.Launch(kernel.rows == kWideRows ? WideProductKernel<Decoders::kAll, kWideRows>
                                        : WideProductKernel<Decoders::kLean, kWideRows / 2>,
               {dim3(list.blocks), kernel.warps * kWarpSize, kWideSharedBytes}, list);
}

}  // namespace winnow::cuda
