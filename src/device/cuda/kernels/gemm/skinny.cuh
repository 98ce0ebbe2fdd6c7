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

  // These two fill the ring. If it was `opened`, the codes are on their way already. A burst of loads would hold up
  // those of a kernel that still runs, so then only `in_flight` units should be, which is 1 or 2.
  __device__ void StartWeights(bool opened = false, int in_flight = kStages) {
#pragma unroll
    for (int unit = 0; unit < kStages; ++unit) {
      if (unit > 0 && in_flight == 1) AwaitCopies<0>();
      if (unit > 1 && in_flight == 2) AwaitCopies<1>();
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
    int first = 0;
#pragma unroll 1
    for (; first < units_ - kLastUnits; first += kTurn) {
#pragma unroll
      for (int i = 0; i < kTurn; ++i) {
        if (kLastUnits == 0 && i > 0 && first + i >= units_) return;
        RunUnit(first + i, kTurn > 1 ? i : first & (kStages - 1), sums);
      }
    }
    if constexpr (kLastUnits > 0) RunLastUnits(first, sums[0]);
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
  static constexpr int kLastUnits = kTurn > 1 && kTiles == 1 ? kTurn : 0;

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

  // The last turn has nothing to fetch. It takes two units at a time, with no branch between them, so that they
  // overlap.
  template <int kStage = 0>
  __device__ void RunLastUnits(int first, float (&sums)[4]) {
    if (first + kStage >= units_) return;
    AwaitCopies<kStages - kStage - 2>();
    __syncwarp();
#pragma unroll
    for (int stage = kStage; stage < kStage + 2; ++stage) {
      float next[4] = {sums[0], sums[1], sums[2], sums[3]};
      cursor_.Read(first + stage, ring_, stage, 0).MultiplyAdd(inputs_.Read(stage), next);
      if (stage == kStage || first + stage < units_) memcpy(sums, next, sizeof next);
    }
    if constexpr (kStage + 2 < kStages) RunLastUnits<kStage + 2>(first, sums);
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

// How a block's warps divide its tiles: `splits` of them share each `warp_tiles`.
struct WarpLayout {
  int split_bits;
  int first_tile;
  int tiles;
  int warp_bytes;

  __device__ WarpLayout(const GemmList& list, const GemmBlock& block) {
    split_bits = __ffs(block.gemm.splits) - 1;
    const int most_tiles = (kSkinnyWarps >> split_bits) * block.gemm.warp_tiles;
    first_tile = block.tile_block * most_tiles;
    tiles = min(most_tiles, block.gemm.weights.tiles - first_tile);
    warp_bytes = list.shared_bytes / kSkinnyWarps;
  }
};

// Adds up the splits of four outputs of one row, and stores them. A warp does eight such rows of tiles in a pass.
class SplitSum {
 public:
  SplitSum() = default;

  // `row` is the output row of lane / 4.
  __device__ SplitSum(const GemmList& list, const GemmBlock& block, int row, int pass) {
    const Gemm& gemm = block.gemm;
    const WarpLayout layout(list, block);
    const int row_bits = 32 - __clz(max(__popc(__ballot_sync(kAllLanes, row >= 0)) / 4, 1) - 1);
    const int place = pass * kMmaRows + Lane() / 4;
    const int tile = place >> row_bits;
    own_ = place - (tile << row_bits);
    row = __shfl_sync(kAllLanes, row, 4 * own_);
    store_ = {block, layout.first_tile + tile, tile < layout.tiles ? row : -1};
    const int team = min(tile, layout.tiles - 1) >> (gemm.warp_tiles - 1);
    first_ = (team << layout.split_bits) * layout.warp_bytes + (tile & (gemm.warp_tiles - 1)) * sizeof(SumTile);
    splits_ = gemm.splits;
    passes_ = CeilDiv(layout.tiles << row_bits, int{kMmaRows});
  }

  __device__ int passes() const { return passes_; }

  __device__ void operator()(int warp_bytes, const float* row_scales) const {
    const float scale = row_scales[own_];
    const float* first = reinterpret_cast<const SumTile*>(DynamicShared() + first_)->Place(own_);
    float4 parts[kSkinnyWarps];
#pragma unroll
    for (int i = 0; i < kSkinnyWarps; ++i) parts[i] = i < splits_ ? Load4(first + i * warp_bytes / 4U) : float4{};
    float4 total = {};
#pragma unroll
    for (const float4& part : parts) total = total + part;
    store_(total * scale);
  }

 private:
  TileStore store_;
  int own_;    // Which of the block's rows.
  int first_;  // The first split's SumTile, in shared memory.
  int splits_;
  int passes_;
};

// What the epilogue needs. The loop has no register to spare for it.
struct SkinnyShared {
  SplitSum first_passes[kEarlyPasses][kWarpSize];
  float row_scales[kMmaRows];
  int output_rows[kMmaRows];
  int block_index;
  int tiles;
  unsigned* made_tiles;
};
static_assert(sizeof(SkinnyShared) <= kSkinnyCommonBytes);

__device__ inline SkinnyShared& SharedOf(const GemmList& list) {
  return *reinterpret_cast<SkinnyShared*>(DynamicShared() + list.shared_bytes);
}

__device__ __forceinline__ void RunEpilogue(const GemmList& list) {
  const SkinnyShared& shared = SharedOf(list);
  const int warp_bytes = list.shared_bytes / kSkinnyWarps;
  const int warp = UniformWarp();
  if (warp < kEarlyPasses) SplitSum(shared.first_passes[warp][Lane()])(warp_bytes, shared.row_scales);
  const int passes = Uniform(shared.first_passes[0][0].passes());
#pragma unroll 1
  for (int pass = warp < kEarlyPasses ? warp + kSkinnyWarps : warp; pass < passes; pass += kSkinnyWarps) {
    const GemmBlock block = FindBlock(list, Uniform(shared.block_index), /*rows_first=*/true);
    SplitSum(list, block, shared.output_rows[Lane() / 4], pass)(warp_bytes, shared.row_scales);
  }
  if (shared.made_tiles == nullptr) return;
  __syncthreads();
  if (threadIdx.x == 0) RaiseCount(shared.made_tiles, shared.tiles);
}

// One block of kSkinnyWarps warps.
template <Dequantizers kSet, bool kMayTakeTurns = false>
__device__ __forceinline__ void RunSkinnyBlock(const GemmList& list, int block_index) {
  static_assert(2 * sizeof(SumTile) <= kRingBytes && kSkinnyWarps == kMmaRows);
  const bool opened = OpenRing(list, block_index);
  const GemmBlock block = FindBlock(list, block_index, /*rows_first=*/true);
  const Gemm& gemm = block.gemm;
  if (gemm.releases_early) ReleaseSuccessor();
  // The kernel before this one may have written which rows to take.
  if (gemm.follows_routing || gemm.input.index != nullptr) AwaitPredecessor();
  const int matrix = block.MatrixIndex();
  const int row = block.OutputRow(kMmaRows, Lane() / 4);
  const bool has_inputs = block.HasInputs();  // Asked now, so as not to wait behind the weights.
  if (matrix < 0) return AwaitPredecessor();
  if constexpr (kMayTakeTurns) {
    if (gemm.tiles_in_turn) return RunTilesInTurn<kSet>(list, block, matrix, row, has_inputs);
  }

  // The first passes of the epilogue get ready now, so that few instructions follow the loop.
  SkinnyShared& shared = SharedOf(list);
  const int warp = UniformWarp();
  if (warp < kEarlyPasses) shared.first_passes[warp][Lane()] = {list, block, row, warp};
  const int own_row = kMmaRows - 1 - warp;  // Whose RMS it finds.
  const Normed& x = gemm.input.x;
  const int input_row = block.InputRow(row);
  const int normed_row = __shfl_sync(kAllLanes, x.squares != nullptr ? input_row : -1, own_row * 4);
  if (Lane() == own_row * 4) {
    shared.output_rows[own_row] = row;
    shared.row_scales[own_row] = MissingFactor(gemm.weights.dequantizer);
  }

  const WarpLayout layout(list, block);
  if (warp == kEarlyPasses) {
    shared.block_index = block_index;
    shared.tiles = layout.tiles;
    shared.made_tiles = gemm.made_tiles != nullptr ? gemm.made_tiles + block.group : nullptr;
  }
  const int tile = (warp >> layout.split_bits) * gemm.warp_tiles;
  const int run = (gemm.weights.units + gemm.splits - 1) >> layout.split_bits;
  const int first_unit = (warp & (gemm.splits - 1)) * run;
  const int units = tile < layout.tiles ? min(run, gemm.weights.units - first_unit) : 0;
  const Bf16* input = block.Input(input_row, first_unit * kUnitCols);
  std::byte* const memory = DynamicShared() + warp * layout.warp_bytes;
  const auto multiply = [&]<typename Format, int kTiles>(std::type_identity<WarpGemm<Format, kTiles>>) {
    WarpGemm<Format, kTiles> stream(memory, list.staged_rows, gemm.weights, matrix, layout.first_tile + tile,
                                    first_unit, units, input);
    stream.StartWeights(opened, block_index < list.early_blocks ? 2 : kMaxRingStages);
    gemm.independent ? ReleaseSuccessor() : AwaitPredecessor();
    if (__builtin_expect(!has_inputs, false)) AwaitInputTiles(block);
    stream.StartInputs();
    if (normed_row >= 0) {
      const float scale = InverseRms(x, normed_row);
      if (Lane() == own_row * 4) SharedOf(list).row_scales[own_row] *= scale;
    }
    float sums[kTiles][4] = {};
    stream.Run(sums);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTiles; ++i) reinterpret_cast<SumTile*>(memory)[i].Write(sums[i]);
  };
  WithDequantizer<kSet>(gemm.weights, [&]<typename Format>(std::type_identity<Format>) {
    if constexpr (Format::kUnitsTogether == 2) {
      if (gemm.warp_tiles == 2) return multiply(std::type_identity<WarpGemm<Format, 2>>{});
    }
    multiply(std::type_identity<WarpGemm<Format, 1>>{});
  });

  __syncthreads();
  RunEpilogue(list);
}

}  // namespace winnow::cuda
