#pragma once

#include <type_traits>

#include "device/cuda/kernels/product.cuh"

// Products of few rows, which memory bandwidth bounds. Weights are the tensor cores' wide operand and rows the narrow
// one. Each warp streams its own run of units through its own ring in shared memory, so the loop has no block barrier,
// and the ring fills while the kernel before this one still runs.
namespace winnow::cuda {

// The activations of one row tile, which travel through the ring with their weights. A multiprocessor answers loads in
// order, so one that was issued only when needed would wait for all the weights on their way from memory.
class StagedInputs {
 public:
  // `memory` is [rows][stage][unit]. Odd rows swap a unit's halves, so that the two rows which eight lanes read
  // together use different banks.
  __device__ StagedInputs(std::byte* memory, int rows) {
    const int row = min(Lane() / 4, rows - 1);
    for (int half = 0; half < 2; ++half) {
      const int place = row * kMaxRingStages * 8 + (half ^ row % 2) * 4 + Lane() % 4;
      halves_[half] = Opaque(reinterpret_cast<uint4*>(memory) + place);
    }
  }

  __device__ void Point(int /*row_tile*/, const uint4* row, int units) {
    next_ = row;
    units_ = units;
  }

  __device__ void Fetch(int unit, int stage) {
    CopyAsyncIf(unit < units_, halves_[0] + stage * 8, next_);
    CopyAsyncIf(unit < units_, halves_[1] + stage * 8, next_ + 4);
    next_ += 8;
  }

  __device__ UnitInput Read(int /*row_tile*/, int stage) const {
    return {halves_[0][stage * 8], halves_[1][stage * 8]};
  }

 private:
  uint4* halves_[2];
  const uint4* next_;
  int units_;
};

// The activations of several row tiles, for which the ring has no room. They are loaded a unit at a time.
template <int kRowTiles>
class DirectInputs {
 public:
  __device__ DirectInputs(std::byte* /*memory*/, int /*rows*/) {}

  __device__ void Point(int row_tile, const uint4* row, int units) {
    next_[row_tile] = row;
    present_[row_tile] = units > 0;
  }

  __device__ void Fetch(int /*unit*/, int /*stage*/) {}

  __device__ UnitInput Read(int row_tile, int /*stage*/) {
    const uint4* row = next_[row_tile];
    next_[row_tile] += 8;
    return present_[row_tile] ? UnitInput{row[0], row[4]} : UnitInput{};
  }

 private:
  const uint4* next_[kRowTiles];
  bool present_[kRowTiles];
};

template <typename Format, int kTiles, int kRowTiles>
class WarpProduct {
 public:
  // Starts to fetch weights. `memory` is NarrowWarpBytes(kTiles, staged_rows) long.
  __device__ WarpProduct(std::byte* memory, int staged_rows, const PackedMatrix& weights, int matrix, int first_tile,
                         int first_unit, int units)
      : cursor_(weights, matrix, first_tile, first_unit),
        ring_(*reinterpret_cast<Ring*>(memory)),
        inputs_(memory + kRingRoom, staged_rows),
        lane_place_(&ring_.pieces[0][0][0][Lane()]),
        units_(units) {
#pragma unroll
    for (int unit = 0; unit < kStages; ++unit) {
      Fetch(unit, unit);
      CommitCopies();
    }
  }

  // Starts to fetch activations. Each is row lane / 4 of its row tile, at the first unit; null if there is none.
  __device__ void SetInputs(const Bf16* const (&rows)[kRowTiles]) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      inputs_.Point(r, reinterpret_cast<const uint4*>(rows[r]) + Lane() % 4, rows[r] != nullptr ? units_ : 0);
    }
#pragma unroll
    for (int unit = 0; unit < kStages; ++unit) {
      inputs_.Fetch(unit, unit);
      CommitCopies();
    }
  }

  // Afterwards the memory is free.
  __device__ void Run(float (&sums)[kTiles][kRowTiles][4]) {
#pragma unroll 1
    for (int first = 0; first < units_; first += kTurn) {
#pragma unroll
      for (int i = 0; i < kTurn; ++i) {
        if (i > 0 && first + i >= units_) return;
        RunUnit(first + i, kTurn > 1 ? i : first & (kStages - 1), sums);
      }
    }
  }

 private:
  static constexpr int kUnitBytes = Format::kPieces * kWarpSize * sizeof(uint4);
  static constexpr int kStages = std::min(kRingCodeBytes / kUnitBytes, kMaxRingStages);
  using Ring = WeightRing<Format, kTiles, kStages>;
  static constexpr int kRingRoom = kRowTiles > 1 ? kTiles* kRingBytes : kRingBytes + (kTiles - 1) * kSecondRecordsBytes;
  static_assert(sizeof(Ring) <= kRingRoom && std::has_single_bit(unsigned{kStages}));

  using Weights = typename WeightCursor<Format, kTiles>::Weights;
  // A turn of the ring is unrolled where that makes its addresses constants and the rest of a unit's work is short.
  static constexpr int kTurn = kRowTiles == 1 && !std::is_same_v<Weights, SplitOperands> ? kStages : 1;

  __device__ void Fetch(int unit, int stage) {
    cursor_.Fetch(unit, unit < units_, ring_, stage, [&](bool wanted, uint4* to, const uint4* from) {
      if constexpr (kTurn == 1) {
        CopyAsyncIf(wanted, to, from);
      } else {
        CopyOnceIf(wanted, lane_place_ + static_cast<int>(to - &ring_.pieces[0][0][0][Lane()]), from);
      }
    });
  }

  __device__ void RunUnit(int unit, int stage, float (&sums)[kTiles][kRowTiles][4]) {
    AwaitCopies<kStages - 1>();
    __syncwarp();
    UnitInput x[kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) x[r] = inputs_.Read(r, stage);
    Weights weights[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile] = cursor_.Read(unit, ring_, stage, tile);
    __syncwarp();

    Fetch(unit + kStages, stage);
    inputs_.Fetch(unit + kStages, stage);
    CommitCopies();
#pragma unroll
    for (int i = 0; i < kTiles * kRowTiles; ++i) {
      weights[i / kRowTiles].MultiplyAdd(x[i % kRowTiles], sums[i / kRowTiles][i % kRowTiles]);
    }
  }

  WeightCursor<Format, kTiles> cursor_;
  Ring& ring_;
  std::conditional_t<kRowTiles == 1, StagedInputs, DirectInputs<kRowTiles>> inputs_;
  OpaquePlace lane_place_;
  int units_;
};

// One block of kNarrowWarps warps: `splits` of them share each set of tiles.
template <Decoders kSet, int kRowTiles>
__device__ inline void RunNarrowBlock(const ProductList& list, int block_index) {
  constexpr int kMostTiles = 2;
  static_assert(kMostTiles * kRowTiles * sizeof(SumTile) <= (kRowTiles == 1 ? 1 : 2) * kRingBytes &&
                kNarrowWarps == kMmaRows);
  __shared__ RowEnding endings[kRowTiles * kMmaRows];

  const ProductBlock block = FindBlock(list, block_index, /*rows_first=*/true);
  const Product& product = block.product;
  if (product.releases_early) ReleaseSuccessor();
  if (product.follows_routing) AwaitPredecessor();
  const int matrix = block.MatrixIndex();
  int outputs[kRowTiles];  // Of row lane / 4 in each row tile.
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) outputs[r] = block.OutputRow(kRowTiles * kMmaRows, r * kMmaRows + Lane() / 4);
  if (matrix < 0) return AwaitPredecessor();

  const int warp = UniformWarp();
  const int warp_tiles = WarpTiles(product.weights, kRowTiles);
  const int split_bits = __ffs(product.splits) - 1;
  const int block_tiles = (kNarrowWarps >> split_bits) * warp_tiles;
  const int first_tile = block.tile_block * block_tiles;
  const int warp_tile = first_tile + (warp >> split_bits) * warp_tiles;
  const int run = (product.weights.units + product.splits - 1) >> split_bits;
  const int first_unit = (warp & (product.splits - 1)) * run;
  const int units = warp_tile < product.weights.tiles ? min(run, product.weights.units - first_unit) : 0;
  if (product.output.norm != nullptr && Lane() < warp_tiles && warp_tile + Lane() < product.weights.tiles) {
    PrefetchToL2(product.output.norm + (warp_tile + Lane()) * kTileRows);
  }

  const bool norms = product.input.x.squares != nullptr;
  const int warp_bytes = list.shared_bytes / kNarrowWarps;
  std::byte* memory = DynamicShared() + warp * warp_bytes;
  WithDecoder<kSet>(product.weights, [&]<typename Format>(std::type_identity<Format>) {
    constexpr int kTiles = kRowTiles > 1 || Format::kPieces == 1 ? 2 : 1;
    WarpProduct<Format, kTiles, kRowTiles> stream(memory, list.staged_rows, product.weights, matrix, warp_tile,
                                                  first_unit, units);
    if (product.input.index != nullptr) AwaitPredecessor();
    const Bf16* rows[kRowTiles];
    int warp_outputs[kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      rows[r] = block.Input(block.InputRow(outputs[r]), first_unit * kUnitCols);
      warp_outputs[r] = __shfl_sync(kAllLanes, outputs[r], warp * 4);
    }
    product.independent ? ReleaseSuccessor() : AwaitPredecessor();
    stream.SetInputs(rows);
    if (norms && warp_outputs[0] >= 0) PrepareEndings(block, warp_outputs, endings + warp, kMmaRows);
    float sums[kTiles][kRowTiles][4] = {};
    stream.Run(sums);
#pragma unroll
    for (int i = 0; i < kTiles * kRowTiles; ++i) {
      reinterpret_cast<SumTile*>(memory)[i].Write(sums[i / kRowTiles][i % kRowTiles]);
    }
  });

  // A job is to add up and store one row tile of one tile. What it reads arrives while the other warps finish.
  const auto job_tile = [&](int job) {
    const int tile = first_tile + job / kRowTiles;
    return job < block_tiles * kRowTiles && tile < product.weights.tiles ? tile : -1;
  };
  int row = outputs[0];
#pragma unroll
  for (int r = 1; r < kRowTiles; ++r) row = warp % kRowTiles == r ? outputs[r] : row;
  HiddenInputs inputs = LoadTileEnding(block, job_tile(warp), row);
  __syncthreads();

#pragma unroll 1
  for (int job = warp; job_tile(job) >= 0; job += kNarrowWarps) {
    if (job > warp) inputs = LoadTileEnding(block, job_tile(job), row);
    const int team = job / kRowTiles >> (warp_tiles - 1);
    const std::byte* first =
        DynamicShared() + (team << split_bits) * warp_bytes + (job - team * warp_tiles * kRowTiles) * sizeof(SumTile);
    float4 total = {};
#pragma unroll
    for (int split = 0; split < kNarrowWarps; ++split) {
      const float4 part = reinterpret_cast<const SumTile*>(first + (split & (product.splits - 1)) * warp_bytes)->Read();
      total = split < product.splits ? total + part : total;
    }
    const float scale = norms ? endings[job % kRowTiles * kMmaRows + Lane() / 4].scale : 1;
    StoreTile(block, job_tile(job), {row, scale * MissingFactor(product.weights.decoder)}, total, inputs);
  }
}

}  // namespace winnow::cuda
