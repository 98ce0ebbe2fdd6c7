#pragma once

#include <type_traits>

#include "device/cuda/kernels/gemm/common.cuh"

// GEMMs of few rows, which memory bandwidth bounds. Weights are the tensor cores' A operand and rows the B operand.
// Each warp streams its own run of units through its own ring in shared memory, so the loop has no block barrier,
// and the ring fills while the kernel before this one still runs.
namespace winnow::cuda {

// The activations, which travel through the ring with their weights. A multiprocessor answers loads in
// order, so one that was issued only when needed would wait for all the weights on their way from memory.
class StagedInputs {
 public:
  // A row has a line for each stage. Each half is swizzled, so that eight rows' same chunk lie in different banks.
  // `input` is row lane / 4 at the first unit, or null if there is none.
  __device__ StagedInputs(std::byte* memory, int rows, const Bf16* input, int units)
      : next_(reinterpret_cast<const uint4*>(input) + Lane() % 4), units_(input != nullptr ? units : 0) {
    const auto place = [&](int row, int chunk) {
      row = min(row, rows - 1);
      return Opaque(reinterpret_cast<uint4*>(memory + RingRowStart(row)) + (chunk ^ row / 2));
    };
    to_ = place(Lane() / 4, Lane() % 4);
    from_ = place(Lane() % kMmaRows, Lane() / kMmaRows);
  }

  __device__ void Fetch(int unit, int stage) {
    CopyAsyncIf(unit < units_, to_ + stage * kUnitChunks, next_);
    CopyAsyncIf(unit < units_, to_ + stage * kUnitChunks + 4, next_ + 4);
    next_ += kUnitChunks;
  }

  __device__ UnitInput Read(int stage) const {
    const auto* first = reinterpret_cast<const Bf16*>(from_ + stage * kUnitChunks);
    return {LoadMatrices(first), LoadMatrices(first + kUnitCols / 2)};
  }

 private:
  uint4* to_;
  const uint4* from_;
  const uint4* next_;
  int units_;
};

template <typename Format, int kTiles>
class WarpGemm {
 public:
  // `memory` is SkinnyWarpBytes(rows) long, and kSecondRecordsBytes more for two tiles. The `units` may run on into
  // the next tiles, for RunTiles.
  __device__ WarpGemm(std::byte* memory, int rows, const PackedMatrix& weights, int matrix, int first_tile,
                      int first_unit, int units, const Bf16* input)
      : cursor_(weights, matrix, first_tile, first_unit),
        ring_(*reinterpret_cast<Ring*>(memory)),
        inputs_(memory + kRingRoom, rows, input, min(units, weights.units)),
        lane_place_(&ring_.pieces[0][0][0][Lane()]),
        units_(units) {}

  // These two fill the ring. If it was `opened`, the codes are on their way already.
  __device__ void StartWeights(bool opened = false) {
#pragma unroll
    for (int unit = 0; unit < kStages; ++unit) {
      Fetch(unit, unit, !opened);
      CommitCopies();
    }
  }

  __device__ void StartInputs() {
#pragma unroll
    for (int unit = 0; unit < kStages; ++unit) {
      inputs_.Fetch(unit, unit);
      CommitCopies();
    }
  }

  // Afterwards the memory is free.
  __device__ void Run(float (&sums)[kTiles][4]) {
#pragma unroll 1
    for (int first = 0; first < units_; first += kTurn) {
#pragma unroll
      for (int i = 0; i < kTurn; ++i) {
        if (i > 0 && first + i >= units_) return;
        RunUnit(first + i, kTurn > 1 ? i : first & (kStages - 1), sums);
      }
    }
  }

  // For tiles of kMaxRingStages units, whose activations stay in the ring. It calls store(sums) for each.
  __device__ void RunTiles(auto store) {
    static_assert(kTurn == kMaxRingStages && kTiles == 1);
#pragma unroll 1
    for (int first = 0; first < units_; first += kTurn) {
      float sums[1][4] = {};
#pragma unroll
      for (int i = 0; i < kTurn; ++i) RunUnit</*kFetchesInputs=*/false>(first + i, i, sums);
      store(sums[0]);
    }
  }

 private:
  static constexpr int kStages = RingStages(Format::kUnitBytes);
  using Ring = WeightRing<Format, kTiles, kStages>;
  static constexpr int kRingRoom = kRingBytes + (kTiles - 1) * kSecondRecordsBytes;
  static_assert(sizeof(Ring) <= kRingRoom && std::has_single_bit(unsigned{kStages}));

  using Weights = WeightsOf<Format>;
  // A turn of the ring is unrolled where that makes its addresses constants and the rest of a unit's work is short.
  static constexpr int kTurn = std::is_same_v<Weights, SplitOperands> ? 1 : kStages;

  __device__ void Fetch(int unit, int stage, bool codes = true) {
    cursor_.Fetch(unit, unit < units_, ring_, stage, [&](bool wanted, uint4* to, const uint4* from) {
      if constexpr (kTurn == 1) {
        CopyAsyncIf(wanted && codes, to, from);
      } else {
        CopyOnceIf(wanted && codes, lane_place_ + static_cast<int>(to - &ring_.pieces[0][0][0][Lane()]), from);
      }
    });
  }

  template <bool kFetchesInputs = true>
  __device__ void RunUnit(int unit, int stage, float (&sums)[kTiles][4]) {
    AwaitCopies<kStages - 1>();
    __syncwarp();
    const UnitInput x = inputs_.Read(stage);
    Weights weights[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile] = cursor_.Read(unit, ring_, stage, tile);
    __syncwarp();

    Fetch(unit + kStages, stage);
    if constexpr (kFetchesInputs) inputs_.Fetch(unit + kStages, stage);
    CommitCopies();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].MultiplyAdd(x, sums[tile]);
  }

  WeightCursor<Format, kTiles> cursor_;
  Ring& ring_;
  StagedInputs inputs_;
  OpaquePlace lane_place_;
  int units_;
};

// Starts to fill a warp's ring with codes, if that is simple. All else that a block must find out takes a microsecond.
__device__ inline bool OpenRing(const GemmList& list, int block_index) {
  const int found = FindGemm(list, block_index);
  const GemmList::Opening& opening = list.openings[found];
  if (opening.chunks == 0) return false;
  const unsigned run = (block_index - list.first_blocks[found]) * kSkinnyWarps + Warp();
  const uint4* from = opening.codes + uint64_t{run} * opening.run_chunks + Lane();
  const OpaquePlace to(reinterpret_cast<uint4*>(DynamicShared() + Warp() * (list.shared_bytes / kSkinnyWarps)) +
                       Lane());
#pragma unroll
  for (int i = 0; i < kRingCodeBytes / sizeof(uint4); i += kWarpSize) CopyOnceIf(i < opening.chunks, to + i, from + i);
  return true;
}

// Blocks start in order, so those that make the inputs are running or have ended.
__device__ inline void AwaitInputTiles(const GemmBlock& block) {
  constexpr int kPatience = 1 << 26;  // Some tens of seconds.
#pragma unroll 1
  for (int tries = 0; !block.HasInputs(); ++tries) {
    if (tries == kPatience) __trap();
    __nanosleep(100);
  }
}

// A warp's work where Gemm::tiles_in_turn. It stores its own sums, so the block's warps never meet. `row` is the output
// row of lane / 4.
template <Dequantizers kSet>
__device__ __forceinline__ void RunTilesInTurn(const GemmList& list, const GemmBlock& block, int matrix, int row,
                                               bool has_inputs) {
  const Gemm& gemm = block.gemm;
  const int warp = UniformWarp();
  const int first_tile = (block.tile_block * kSkinnyWarps + warp) * gemm.warp_tiles;
  const int units = min(gemm.warp_tiles, gemm.weights.tiles - first_tile) * kMaxRingStages;
  const Bf16* input = block.Input(block.InputRow(row), 0);
  const int rows[2] = {__shfl_sync(kAllLanes, row, Lane() % 4 * 8), __shfl_sync(kAllLanes, row, Lane() % 4 * 8 + 4)};
  int output = first_tile * kTileRows + Lane() / 4;
  WithDequantizer<kSet>(gemm.weights, [&]<typename Format>(std::type_identity<Format>) {
    if constexpr (RingStages(Format::kUnitBytes) == kMaxRingStages) {
      WarpGemm<Format, 1> stream(DynamicShared() + warp * (list.shared_bytes / kSkinnyWarps), list.staged_rows,
                                 gemm.weights, matrix, first_tile, 0, units, input);
      stream.StartWeights();
      AwaitPredecessor();
      if (__builtin_expect(!has_inputs, false)) AwaitInputTiles(block);
      stream.StartInputs();
      stream.RunTiles([&](const float(&sums)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Bf16* to = static_cast<Bf16*>(gemm.output.values) + int64_t{rows[i % 2]} * gemm.output.row_stride + output;
          const uint32_t bits = PackBf16(sums[i] * MissingFactor(gemm.weights.dequantizer), 0);
          if (rows[i % 2] >= 0) to[i / 2 * kOctet] = {static_cast<uint16_t>(bits)};
        }
        output += kTileRows;
      });
    }
  });
}

// One block of kSkinnyWarps warps: `splits` of them share each set of tiles.
template <Dequantizers kSet, bool kMayTakeTurns = false>
__device__ __forceinline__ void RunSkinnyBlock(const GemmList& list, int block_index) {
  static_assert(2 * sizeof(SumTile) <= kRingBytes && kSkinnyWarps == kMmaRows);
  __shared__ float row_scales[kMmaRows];
  __shared__ int output_rows[kSkinnyWarps][kMmaRows];  // The loop has no register to spare for them.

  const bool opened = OpenRing(list, block_index);
  const GemmBlock block = FindBlock(list, block_index, /*rows_first=*/true);
  const Gemm& gemm = block.gemm;
  if (gemm.releases_early) ReleaseSuccessor();
  // The kernel before this one may have written which rows to take.
  if (gemm.follows_routing || gemm.input.index != nullptr) AwaitPredecessor();
  const int matrix = block.MatrixIndex();
  int row = block.OutputRow(kMmaRows, Lane() / 4);
  const bool has_inputs = block.HasInputs();  // Asked now, so as not to wait behind the weights.
  if (matrix < 0) return AwaitPredecessor();
  if constexpr (kMayTakeTurns) {
    if (gemm.tiles_in_turn) return RunTilesInTurn<kSet>(list, block, matrix, row, has_inputs);
  }

  const int warp = UniformWarp();
  const int warp_tiles = gemm.warp_tiles;
  const int split_bits = __ffs(gemm.splits) - 1;
  const int block_tiles = (kSkinnyWarps >> split_bits) * warp_tiles;
  const int first_tile = block.tile_block * block_tiles;
  const int warp_tile = first_tile + (warp >> split_bits) * warp_tiles;
  const int run = (gemm.weights.units + gemm.splits - 1) >> split_bits;
  const int first_unit = (warp & (gemm.splits - 1)) * run;
  const int units = warp_tile < gemm.weights.tiles ? min(run, gemm.weights.units - first_unit) : 0;
  if (gemm.output.norm != nullptr && Lane() < warp_tiles && warp_tile + Lane() < gemm.weights.tiles) {
    PrefetchToL2(gemm.output.norm + (warp_tile + Lane()) * kTileRows);
  }

  if (Lane() % 4 == 0) output_rows[warp][Lane() / 4] = row;
  const Normed& x = gemm.input.x;
  const int input_row = block.InputRow(row);
  const Bf16* input = block.Input(input_row, first_unit * kUnitCols);
  const int normed_row = __shfl_sync(kAllLanes, x.squares != nullptr ? input_row : -1, warp * 4);
  const int warp_bytes = list.shared_bytes / kSkinnyWarps;
  std::byte* memory = DynamicShared() + warp * warp_bytes;
  const auto multiply = [&]<typename Format, int kTiles>(std::type_identity<WarpGemm<Format, kTiles>>) {
    WarpGemm<Format, kTiles> stream(memory, list.staged_rows, gemm.weights, matrix, warp_tile, first_unit, units,
                                    input);
    stream.StartWeights(opened);
    gemm.independent ? ReleaseSuccessor() : AwaitPredecessor();
    if (__builtin_expect(!has_inputs, false)) AwaitInputTiles(block);
    stream.StartInputs();
    if (normed_row >= 0) {
      const float scale = InverseRms(x, normed_row);
      if (Lane() == 0) row_scales[warp] = scale;
    }
    float sums[kTiles][4] = {};
    stream.Run(sums);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) reinterpret_cast<SumTile*>(memory)[tile].Write(sums[tile]);
  };
  WithDequantizer<kSet>(gemm.weights, [&]<typename Format>(std::type_identity<Format>) {
    if constexpr (Format::kUnitsTogether == 2) {
      if (warp_tiles == 2) return multiply(std::type_identity<WarpGemm<Format, 2>>{});
    }
    multiply(std::type_identity<WarpGemm<Format, 1>>{});
  });

  // A job is to add up and store one tile. What it reads arrives while the other warps finish.
  const auto job_tile = [&](int job) {
    return job < block_tiles && first_tile + job < gemm.weights.tiles ? first_tile + job : -1;
  };
  __syncwarp();
  row = output_rows[warp][Lane() / 4];
  HiddenInputs inputs = LoadEpilogueInputs(block, job_tile(warp), row);
  __syncthreads();

#pragma unroll 1
  for (int job = warp; job_tile(job) >= 0; job += kSkinnyWarps) {
    if (job > warp) inputs = LoadEpilogueInputs(block, job_tile(job), row);
    const int team = job >> (warp_tiles - 1);
    const std::byte* first =
        DynamicShared() + (team << split_bits) * warp_bytes + (job - team * warp_tiles) * sizeof(SumTile);
    float4 parts[kSkinnyWarps];
#pragma unroll
    for (int split = 0; split < kSkinnyWarps; ++split) {
      parts[split] = reinterpret_cast<const SumTile*>(first + (split & (gemm.splits - 1)) * warp_bytes)->Read();
    }
    float4 total = float4{} + parts[0];
    if (gemm.splits > 1) total = total + parts[1];
    if (gemm.splits > 2) total = total + parts[2] + parts[3];
    if (gemm.splits > 4) total = total + parts[4] + parts[5] + parts[6] + parts[7];
    const float scale = x.squares != nullptr ? row_scales[Lane() / 4] : 1;
    StoreTile(block, job_tile(job), {row, scale * MissingFactor(gemm.weights.dequantizer)}, total, inputs);
    if (gemm.made_tiles == nullptr) continue;
    __syncwarp();
    if (Lane() == 0) RaiseCount(gemm.made_tiles + block.group);
  }
}

}  // namespace winnow::cuda
