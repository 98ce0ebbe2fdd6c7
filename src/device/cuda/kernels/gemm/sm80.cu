// GEMMs of many rows, which instruction issue bounds. A block stages its rows of activations in shared memory for
// all its warps, and each warp walks the whole length of its own two tiles. With half of the rows, registers suffice
// for twice the warps, which keeps a multiprocessor busier.

#include "device/cuda/kernels/gemm/common.cuh"

namespace winnow::cuda {
namespace {

template <typename Format, int kRows>
class Sm80Block {
 public:
  static constexpr int kRowTiles = kRows / kMmaRows;

  __device__ Sm80Block(const GemmBlock& block, const BlockShare& share, const int* input_rows)
      : gemm_(block.gemm),
        shared_(*reinterpret_cast<Shared*>(DynamicShared())),
        cursor_(gemm_.weights, block.MatrixIndex(), share.first_tile + Warp() * kSm80WarpTiles, share.first_unit),
        units_(share.end_unit - share.first_unit) {
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const Bf16* row = block.Input(input_rows[OwnRow(i)], share.first_unit * kUnitCols);
      rows_[i] = reinterpret_cast<const uint4*>(row) + OwnChunk();
      row_units_[i] = row != nullptr ? units_ : 0;
    }
  }

  // Gives the lane's sums by row tile, and then by tile.
  __device__ void Multiply(int row_tiles, float4 (&totals)[kSm80WarpTiles * kRowTiles]) {
    for (int unit = 0; unit < kStages - 1; ++unit) Fetch(unit, unit);
#pragma unroll 1
    for (int i = 0; i < kSm80WarpTiles * row_tiles; ++i) totals[i] = {};
    for (int unit = 0, stage = 0, spent = kStages - 1; unit < units_;) {
      Sums sums = {};
      for (const int end = min(unit + gemm_.RunUnits(), units_); unit < end; ++unit) {
        AwaitCopies<kStages - 2>();
        __syncthreads();
        Fetch(unit + kStages - 1, spent);
        MultiplyUnit(unit, stage, row_tiles, sums);
        spent = stage;
        stage = stage + 1 == kStages ? 0 : stage + 1;
      }
#pragma unroll
      for (int i = 0; i < kSm80WarpTiles * kRowTiles; ++i) {
        const float* four = sums[i % kSm80WarpTiles][i / kSm80WarpTiles];
        if (i / kSm80WarpTiles < row_tiles) totals[i] = totals[i] + float4{four[0], four[1], four[2], four[3]};
      }
    }
  }

 private:
  static constexpr int kWarps = Sm80Warps(kRows);
  static constexpr int kThreadChunks = kRows * kUnitChunks / (kWarps * kWarpSize);
  static constexpr size_t kStageBytes =
      sizeof(uint4) * kRows * kUnitChunks + kWarps * kSm80WarpTiles * (Format::kUnitBytes + Format::kRecordBytes);
  static constexpr int kStages = std::min<int>(kSm80SharedBytes / kStageBytes, 6);

  using Sums = float[kSm80WarpTiles][kRowTiles][4];
  using Cursor = WeightCursor<Format, kSm80WarpTiles>;

  struct Shared {
    Line inputs[kStages][kRows];
    WeightRing<Format, kSm80WarpTiles, kStages> weights[kWarps];
  };
  static_assert(sizeof(Shared) <= kSm80SharedBytes && kStages >= 2);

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
    constexpr int kTogether = std::is_same_v<WeightsOf<Format>, SplitOperands> ? 1 : kSm80WarpTiles;
#pragma unroll
    for (int first = 0; first < kSm80WarpTiles; first += kTogether) {
      WeightsOf<Format> weights[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) weights[i] = cursor_.Read(unit, shared_.weights[Warp()], stage, first + i);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        // Coarsely, so that the MMAs in between can overlap.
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

  const Gemm& gemm_;
  Shared& shared_;
  Cursor cursor_;
  int units_;
  const uint4* rows_[kThreadChunks];
  int row_units_[kThreadChunks];
};

template <Dequantizers kSet, int kRows>
__global__ __launch_bounds__(Sm80Warps(kRows) * kWarpSize,
                             2) void Sm80GemmKernel(const __grid_constant__ GemmList list) {
  constexpr int kWarps = Sm80Warps(kRows);
  __shared__ EpilogueRow epilogue_rows[kRows];
  __shared__ int input_rows[kRows];
  AwaitPredecessor();
  const GemmBlock block = FindBlock(list, blockIdx.x, /*rows_first=*/false);
  const Gemm& gemm = block.gemm;
  if (block.MatrixIndex() < 0) return;

  if (threadIdx.x < kRows) {
    const int output = block.OutputRow(kRows, threadIdx.x);
    input_rows[threadIdx.x] = block.InputRow(output);
    epilogue_rows[threadIdx.x] = block.Ending(output);
  }
  const int rows = __syncthreads_count(threadIdx.x < kRows && input_rows[threadIdx.x] >= 0);
  const int row_tiles = CeilDiv(rows, int{kMmaRows});
  const BlockShare share = ShareOf(block, kWarps * kSm80WarpTiles);
  // These are seldom used. In registers they would leave none for one MMA to start while another runs.
  float4 totals[kSm80WarpTiles * kRows / kMmaRows];
  KeepInMemory(totals);
  WithDequantizer<kSet>(gemm.weights, [&]<typename Format>(std::type_identity<Format>) {
    Sm80Block<Format, kRows>(block, share, input_rows).Multiply(row_tiles, totals);
  });
  __syncthreads();  // The stages are now free.

  SumTile& turned = reinterpret_cast<SumTile*>(DynamicShared())[Warp()];
#pragma unroll 1
  for (int i = 0; i < kSm80WarpTiles * row_tiles; ++i) {
    const int tile = share.first_tile + Warp() * kSm80WarpTiles + i % kSm80WarpTiles;
    const int row_tile = i / kSm80WarpTiles;
    if (tile >= gemm.weights.tiles) continue;
    if (gemm.partial_sums != nullptr) {
      PartialSums(gemm, block.batch, tile, block.group * kRows / kMmaRows + row_tile)[share.part * kWarpSize] =
          totals[i];
    } else {
      StoreSums(block, tile, epilogue_rows[row_tile * kMmaRows + Lane() / 4], totals[i], turned);
    }
  }
}

}  // namespace

void LaunchSm80Gemms(Stream& stream, const GemmKernel& kernel, const GemmList& list) {
  stream.Launch(kernel.rows == kSm80Rows ? Sm80GemmKernel<Dequantizers::kAll, kSm80Rows>
                                         : Sm80GemmKernel<Dequantizers::kLean, kSm80Rows / 2>,
                {dim3(list.blocks), Sm80Warps(kernel.rows) * kWarpSize, kSm80SharedBytes}, list);
}

}  // namespace winnow::cuda
