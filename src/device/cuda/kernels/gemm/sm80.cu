// Products of many rows, which instruction issue bounds. A block stages its rows of activations in shared memory for
// all its warps, and each warp walks the whole length of its own two tiles. With half of the rows, registers suffice
// for twice the warps, which keeps a multiprocessor busier.

#include "device/cuda/kernels/gemm/common.cuh"

namespace winnow::cuda {
namespace {

template <typename Format, int kRows>
class WideBlock {
 public:
  static constexpr int kRowTiles = kRows / kMmaRows;

  __device__ WideBlock(const ProductBlock& block, const BlockShare& share, const int* input_rows)
      : product_(block.product),
        shared_(*reinterpret_cast<Shared*>(DynamicShared())),
        cursor_(product_.weights, block.MatrixIndex(), share.first_tile + Warp() * kWideWarpTiles, share.first_unit),
        units_(share.end_unit - share.first_unit) {
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const Bf16* row = block.Input(input_rows[OwnRow(i)], share.first_unit * kUnitCols);
      rows_[i] = reinterpret_cast<const uint4*>(row) + OwnChunk();
      row_units_[i] = row != nullptr ? units_ : 0;
    }
  }

  // Gives the lane's sums by row tile, and then by tile.
  __device__ void Multiply(int row_tiles, float4 (&totals)[kWideWarpTiles * kRowTiles]) {
    for (int unit = 0; unit < kStages - 1; ++unit) Fetch(unit, unit);
#pragma unroll 1
    for (int i = 0; i < kWideWarpTiles * row_tiles; ++i) totals[i] = {};
    for (int unit = 0, stage = 0, spent = kStages - 1; unit < units_;) {
      Sums sums = {};
      for (const int end = min(unit + product_.RunUnits(), units_); unit < end; ++unit) {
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
        if (i / kWideWarpTiles < row_tiles) totals[i] = totals[i] + float4{four[0], four[1], four[2], four[3]};
      }
    }
  }

 private:
  static constexpr int kWarps = WideWarps(kRows);
  static constexpr int kThreadChunks = kRows * kUnitChunks / (kWarps * kWarpSize);
  static constexpr size_t kStageBytes =
      sizeof(uint4) * kRows * kUnitChunks + kWarps * kWideWarpTiles * (Format::kUnitBytes + Format::kRecordBytes);
  static constexpr int kStages = std::min<int>(kWideSharedBytes / kStageBytes, 6);

  using Sums = float[kWideWarpTiles][kRowTiles][4];
  using Cursor = WeightCursor<Format, kWideWarpTiles>;

  struct Shared {
    Line inputs[kStages][kRows];
    WeightRing<Format, kWideWarpTiles, kStages> weights[kWarps];
  };
  static_assert(sizeof(Shared) <= kWideSharedBytes && kStages >= 2);

  __device__ static int OwnChunk() { return static_cast<int>(threadIdx.x % kUnitChunks); }
  __device__ static int OwnRow(int i) { return static_cast<int>((i * kWarps * kWarpSize + threadIdx.x) / kUnitChunks); }

  __device__ void Fetch(int unit, int stage) {
    cursor_.Fetch(unit, unit < units_, shared_.weights[Warp()], stage);
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      CopyAsyncIf(unit < row_units_[i], &Swizzled(shared_.inputs[stage], OwnRow(i), OwnChunk()),
                  rows_[i] + unit * kUnitChunks);
    }
    CommitCopies();
  }

  __device__ void MultiplyUnit(int unit, int stage, int row_tiles, Sums& sums) const {
    // Tiles share the loads of their inputs, unless their weights are split, which leaves registers for only one.
    constexpr int kTogether = std::is_same_v<WeightsOf<Format>, SplitOperands> ? 1 : kWideWarpTiles;
#pragma unroll
    for (int first = 0; first < kWideWarpTiles; first += kTogether) {
      WeightsOf<Format> weights[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) weights[i] = cursor_.Read(unit, shared_.weights[Warp()], stage, first + i);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        // Coarsely, so that the products in between can overlap.
        if (r >= 2 && r % (kRowTiles / 4) == 0 && r >= row_tiles) break;
        const auto half = [&](int first_chunk) {
          const uint4& row = Swizzled(shared_.inputs[stage] + r * kMmaRows, Lane() % 8, first_chunk + Lane() / 8);
          return LoadMatrices(reinterpret_cast<const Bf16*>(&row));
        };
        const UnitInput x = {half(0), half(kUnitChunks / 2)};
#pragma unroll
        for (int i = 0; i < kTogether; ++i) weights[i].MultiplyAdd(x, sums[first + i][r]);
      }
    }
  }

  const Product& product_;
  Shared& shared_;
  Cursor cursor_;
  int units_;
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
  const Product& product = block.product;
  if (block.MatrixIndex() < 0) return;

  if (threadIdx.x < kRows) {
    const int output = block.OutputRow(kRows, threadIdx.x);
    input_rows[threadIdx.x] = block.InputRow(output);
    endings[threadIdx.x] = block.Ending(output);
  }
  const int rows = __syncthreads_count(threadIdx.x < kRows && input_rows[threadIdx.x] >= 0);
  const int row_tiles = CeilDiv(rows, int{kMmaRows});
  const BlockShare share = ShareOf(block, kWarps * kWideWarpTiles);
  // These are seldom used. In registers they would leave none for one product to start while another runs.
  float4 totals[kWideWarpTiles * kRows / kMmaRows];
  KeepInMemory(totals);
  WithDecoder<kSet>(product.weights, [&]<typename Format>(std::type_identity<Format>) {
    WideBlock<Format, kRows>(block, share, input_rows).Multiply(row_tiles, totals);
  });
  __syncthreads();  // The stages are now free.

  SumTile& turned = reinterpret_cast<SumTile*>(DynamicShared())[Warp()];
#pragma unroll 1
  for (int i = 0; i < kWideWarpTiles * row_tiles; ++i) {
    const int tile = share.first_tile + Warp() * kWideWarpTiles + i % kWideWarpTiles;
    const int row_tile = i / kWideWarpTiles;
    if (tile >= product.weights.tiles) continue;
    if (product.partial_sums != nullptr) {
      PartialSums(product, block.batch, tile, block.group * kRows / kMmaRows + row_tile)[share.part * kWarpSize] =
          totals[i];
    } else {
      StoreSums(block, tile, endings[row_tile * kMmaRows + Lane() / 4], totals[i], turned);
    }
  }
}

}  // namespace

void LaunchWideProducts(Queue& queue, const ProductKernel& kernel, const ProductList& list) {
  queue.Launch(kernel.rows == kWideRows ? WideProductKernel<Decoders::kAll, kWideRows>
                                        : WideProductKernel<Decoders::kLean, kWideRows / 2>,
               {dim3(list.blocks), WideWarps(kernel.rows) * kWarpSize, kWideSharedBytes}, list);
}

}  // namespace winnow::cuda
