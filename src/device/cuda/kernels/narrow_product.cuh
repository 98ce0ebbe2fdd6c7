#pragma once

#include "device/cuda/kernels/product.cuh"

// Products of few rows, which memory bandwidth bounds. Weights are the tensor cores' wide operand and rows the narrow
// one. Each warp streams its own run of units through its own ring in shared memory, so the loop has no block barrier,
// and the ring fills while the kernel before this one still runs.
namespace winnow::cuda {

template <typename Decoder, int kTiles, int kRowTiles>
class WarpProduct {
 public:
  // Starts to fetch weights. `ring` is kTiles * kRingBytes long.
  __device__ WarpProduct(std::byte* ring, const PackedMatrix& weights, int matrix, int first_tile, int first_unit,
                         int units)
      : cursor_(weights, matrix, first_tile, first_unit), ring_(*reinterpret_cast<Ring*>(ring)), units_(units) {
#pragma unroll
    for (int unit = 0; unit < kStages; ++unit) FetchWeights(unit, unit);
  }

  // Starts to fetch activations. `row` is row lane / 4 of that row tile, at the first unit; null if there is none.
  __device__ void SetInput(int row_tile, const Bf16* row) {
    rows_[row_tile] = reinterpret_cast<const uint4*>(row) + Lane() % 4;
    input_units_[row_tile] = row != nullptr ? units_ : 0;
#pragma unroll
    for (int unit = 0; unit < kAhead; ++unit) FetchInput(row_tile, unit, inputs_[unit][row_tile]);
  }

  // Afterwards the ring is free.
  __device__ void Run(float (&sums)[kTiles][kRowTiles][4]) {
    int stage = 0;
    for (int base = 0; base < units_; base += kAhead) {
#pragma unroll
      for (int ahead = 0; ahead < kAhead; ++ahead) {
        const int unit = base + ahead;
        if (unit >= units_) break;
        AwaitCopies<kStages - 1>();
        __syncwarp();
        DecodedUnit<Decoder> weights[kTiles];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) weights[tile].Read(ring_, stage, tile);
        __syncwarp();
        FetchWeights(unit + kStages, stage);
        stage = stage + 1 == kStages ? 0 : stage + 1;
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) weights[tile].MultiplyAdd(inputs_[ahead][r], sums[tile][r]);
          FetchInput(r, unit + kAhead, inputs_[ahead][r]);
        }
      }
    }
  }

 private:
  static constexpr int kStages = kRingCodeBytes / (Decoder::kPieces * kWarpSize * sizeof(uint4));
  using Ring = WeightRing<Decoder, kTiles, kStages>;
  static_assert(sizeof(Ring) <= kTiles * kRingBytes);
  static constexpr int kAhead = kRowTiles < 4 ? 2 : 1;  // Units of activations in registers.

  __device__ void FetchWeights(int unit, int stage) {
    cursor_.Fetch(unit < units_, ring_, stage);
    CommitCopies();
  }

  __device__ void FetchInput(int row_tile, int unit, UnitInput& input) {
    if (unit < input_units_[row_tile]) input = {rows_[row_tile][0], rows_[row_tile][4]};
    rows_[row_tile] += 8;
  }

  WeightCursor<Decoder, kTiles> cursor_;
  Ring& ring_;
  int units_;
  const uint4* rows_[kRowTiles];
  int input_units_[kRowTiles];
  UnitInput inputs_[kAhead][kRowTiles] = {};
};

// One block of kNarrowWarps warps: `splits` of them share each set of tiles. `make_input(block)` is called by the whole
// block once the kernel before has finished, and before activations are read.
template <int kTiles, int kRowTiles, typename MakeInput>
__device__ inline void RunNarrowBlock(const ProductList& list, int block_index, MakeInput make_input) {
  constexpr int kRows = kRowTiles * kMmaRows;
  constexpr int kWarpBytes = kTiles * kRingBytes;
  static_assert(kTiles * kRowTiles * sizeof(SumTile) <= kWarpBytes);
  __shared__ RowEnding endings[kRows];

  const ProductBlock block = FindBlock(list, block_index, /*rows_first=*/true);
  const Product& product = block.product;
  const bool routed = product.groups.expert != nullptr;
  if (routed) AwaitPredecessor();
  const int matrix = block.MatrixIndex();
  if (matrix < 0) return;

  const int warp = UniformWarp();
  const int split_bits = __ffs(product.splits) - 1;
  const int block_tiles = (kNarrowWarps >> split_bits) * kTiles;
  const int first_tile = block.tile_block * block_tiles;
  const int warp_tile = first_tile + (warp >> split_bits) * kTiles;
  const int first_unit = (warp & (product.splits - 1)) * UnitsPerSplit(product);
  const int units =
      warp_tile < product.weights.tiles ? min(UnitsPerSplit(product), product.weights.units - first_unit) : 0;
  if (product.output.norm != nullptr && Lane() < kTiles && warp_tile + Lane() < product.weights.tiles) {
    PrefetchToL2(product.output.norm + (warp_tile + Lane()) * kTileRows);
  }

  std::byte* ring = DynamicShared() + warp * kWarpBytes;
  float sums[kTiles][kRowTiles][4] = {};
  WithDecoder(product.weights.format, [&]<typename Decoder>(Decoder) {
    WarpProduct<Decoder, kTiles, kRowTiles> stream(ring, product.weights, matrix, warp_tile, first_unit, units);
    if (product.independent) {
      ReleaseSuccessor();
    } else if (!routed) {
      AwaitPredecessor();
    }
    make_input(block);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const Bf16* row = block.Input(block.InputRow(block.OutputRow(kRows, r * kMmaRows + Lane() / 4)));
      stream.SetInput(r, row != nullptr ? row + first_unit * kUnitCols : nullptr);
    }
    PrepareEndings<kNarrowWarps, kRows>(block, endings);
    stream.Run(sums);
  });

#pragma unroll
  for (int i = 0; i < kTiles * kRowTiles; ++i)
    reinterpret_cast<SumTile*>(ring)[i].Write(sums[i / kRowTiles][i % kRowTiles]);
  __syncthreads();

  for (int job = warp; job < block_tiles * kRowTiles; job += kNarrowWarps) {
    const int tile = first_tile + job / kRowTiles;
    if (tile >= product.weights.tiles) break;
    const std::byte* rings = DynamicShared() + (job / (kTiles * kRowTiles) << split_bits) * kWarpBytes;
    float4 total = {};
    for (int split = 0; split < product.splits; ++split) {
      total = total + reinterpret_cast<const SumTile*>(rings + split * kWarpBytes)[job % (kTiles * kRowTiles)].Read();
    }
    StoreTile(block, tile, endings[job % kRowTiles * kMmaRows + Lane() / 4], total);
  }
}

template <int kTiles, int kRowTiles>
__device__ inline void RunNarrowBlock(const ProductList& list, int block_index) {
  RunNarrowBlock<kTiles, kRowTiles>(list, block_index, [](const ProductBlock&) {});
}

}  // namespace winnow::cuda
