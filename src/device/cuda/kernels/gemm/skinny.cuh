#pragma once

#include <type_traits>

#include "device/cuda/kernels/gemm/warp_gemm.cuh"

// A block of a GEMM of few rows, which memory bandwidth bounds. Its warps each multiply a run of units, and then they
// add up their sums.
namespace winnow::cuda {

// Starts to fill a warp's ring with codes, if that is simple. All else that a block must find out takes a microsecond.
// `block` counts from the first of its GEMM's, or of its expert's.
__device__ inline bool OpenRing(const GemmList& list, const GemmList::Opening& opening, int block, int expert = 0) {
  if (opening.chunks == 0) return false;
  const unsigned run = expert * opening.expert_runs + block * kSkinnyWarps + Warp();
  const uint4* from = opening.codes + uint64_t{run} * opening.run_chunks + Lane();
  const OpaquePlace to(reinterpret_cast<uint4*>(DynamicShared() + Warp() * (list.ring_bytes / kSkinnyWarps)) + Lane());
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
                                               bool opened, bool has_inputs) {
  const Gemm& gemm = block.gemm;
  const int warp = UniformWarp();
  const int first_tile = (block.tile_block * kSkinnyWarps + warp) * gemm.warp_tiles;
  const int units = min(gemm.warp_tiles, gemm.weights.tiles - first_tile) * kMaxRingStages;
  const Bf16* input = block.Input(block.InputRow(row), 0);
  const int rows[2] = {__shfl_sync(kAllLanes, row, Lane() % 4 * 8), __shfl_sync(kAllLanes, row, Lane() % 4 * 8 + 4)};
  int output = first_tile * kTileRows + Lane() / 4;
  WithDequantizer<kSet>(gemm.weights, [&]<typename Format>(std::type_identity<Format>) {
    if constexpr (RingStages(Format::kUnitBytes) == kMaxRingStages) {
      WarpGemm<Format, 1> stream(DynamicShared() + warp * (list.ring_bytes / kSkinnyWarps), list.staged_rows,
                                 gemm.weights, matrix, first_tile, 0, units, input);
      stream.StartWeights(opened);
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
    warp_bytes = list.ring_bytes / kSkinnyWarps;
  }
};

// A block has 2 to this power rows or fewer. `row` is the output row of lane / 4.
__device__ inline int RowBits(int row) {
  return 32 - __clz(max(__popc(__ballot_sync(kAllLanes, row >= 0)) / 4, 1) - 1);
}

// Adds up the splits of four outputs of one row, and stores them. In one pass of the epilogue a warp does
// that for eight rows of a tile, or for fewer rows of several tiles.
class SplitSum {
 public:
  // `row` is the output row of lane / 4.
  __device__ SplitSum(const GemmList& list, const GemmBlock& block, int row, int pass) {
    const Gemm& gemm = block.gemm;
    const WarpLayout layout(list, block);
    const int row_bits = RowBits(row);
    const int place = pass * kMmaRows + Lane() / 4;
    const int tile = place >> row_bits;
    own_ = place - (tile << row_bits);
    row = __shfl_sync(kAllLanes, row, 4 * own_);
    store_ = {block, layout.first_tile + tile, tile < layout.tiles ? row : -1};
    const int team = min(tile, layout.tiles - 1) >> (gemm.warp_tiles - 1);
    first_ = (team << layout.split_bits) * layout.warp_bytes + (tile & (gemm.warp_tiles - 1)) * sizeof(SumTile);
    splits_ = gemm.splits;
    warp_floats_ = layout.warp_bytes / sizeof(float);
  }

  __device__ void operator()(const float* row_scales) const {
    const float scale = row_scales[own_];
    const float* first = reinterpret_cast<const SumTile*>(DynamicShared() + first_)->Place(own_);
    float4 parts[kSkinnyWarps];
#pragma unroll
    for (int i = 0; i < kSkinnyWarps; ++i) parts[i] = Load4(first + (i & (splits_ - 1)) * warp_floats_);
    float4 total = {};
#pragma unroll
    for (int i = 0; i < kSkinnyWarps; ++i) {
      if (i < splits_) total = total + parts[i];
    }
    store_(total * scale);
  }

 private:
  TileStore store_;
  int own_;    // Which of the block's rows.
  int first_;  // The first split's SumTile, in shared memory.
  int splits_;
  int warp_floats_;  // From each split's to the next.
};

// What the epilogue needs. The loop has no register to spare for it.
struct alignas(kEpilogueBytes) SkinnyShared {
  float row_scales[kMmaRows];
  int output_rows[kMmaRows];
  int block_index;
  int passes;
  int tiles;
  unsigned* made_tiles;

  __device__ SplitSum& EarlyPass(int pass) { return reinterpret_cast<SplitSum*>(this + 1)[pass * kWarpSize + Lane()]; }
};
static_assert(sizeof(SkinnyShared) == kEpilogueBytes && sizeof(SplitSum) * kWarpSize == kEarlyPassBytes);

__device__ inline SkinnyShared& SharedOf(const GemmList& list) {
  return *reinterpret_cast<SkinnyShared*>(DynamicShared() + list.ring_bytes);
}

// Each warp leaves its sums where its ring was.
__device__ __forceinline__ void RunEpilogue(const GemmList& list, const float (&sums)[2][4]) {
  SkinnyShared& shared = SharedOf(list);
  const int warp = UniformWarp();
  const bool is_ready = warp < list.early_passes;
  auto* const tiles = reinterpret_cast<SumTile*>(DynamicShared() + warp * (list.ring_bytes / kSkinnyWarps));
  tiles[0].Write(sums[0]);
  tiles[1].Write(sums[1]);
  if (is_ready) {
    const SplitSum ready = shared.EarlyPass(warp);
    __syncthreads();
    ready(shared.row_scales);
  } else {
    __syncthreads();
  }
  const int passes = Uniform(shared.passes);
#pragma unroll 1
  for (int pass = is_ready ? warp + kSkinnyWarps : warp; pass < passes; pass += kSkinnyWarps) {
    const GemmBlock block = FindBlock(list, Uniform(shared.block_index), /*rows_first=*/true);
    SplitSum(list, block, shared.output_rows[Lane() / 4], pass)(shared.row_scales);
  }
  if (shared.made_tiles == nullptr) return;
  __syncthreads();
  if (threadIdx.x == 0) RaiseCount(shared.made_tiles, shared.tiles);
}

// One block of kSkinnyWarps warps.
template <Dequantizers kSet, bool kMayTakeTurns = false>
__device__ __forceinline__ void RunSkinnyBlock(const GemmList& list, int block_index) {
  static_assert(2 * sizeof(SumTile) <= kRingBytes && kSkinnyWarps == kMmaRows);
  const int found = FindGemm(list, block_index);
  const GemmList::Opening& opening = list.openings[found];
  bool opened = opening.expert_runs == 0 && OpenRing(list, opening, block_index - list.first_blocks[found]);
  const GemmBlock block = FindBlock(list, block_index, /*rows_first=*/true);
  const Gemm& gemm = block.gemm;
  if (gemm.releases_early) ReleaseSuccessor();
  // The kernel before this one may have written which rows to take.
  if (gemm.follows_routing || gemm.input.index != nullptr) AwaitPredecessor();
  const int matrix = block.MatrixIndex();
  const int row = block.OutputRow(kMmaRows, Lane() / 4);
  const bool has_inputs = block.HasInputs();  // Asked now, so as not to wait behind the weights.
  if (matrix < 0) return AwaitPredecessor();
  if (opening.expert_runs > 0) opened = OpenRing(list, opening, block.tile_block, matrix);
  if constexpr (kMayTakeTurns) {
    if (gemm.tiles_in_turn) return RunTilesInTurn<kSet>(list, block, matrix, row, opened, has_inputs);
  }

  // The first passes of the epilogue get ready now, so that few instructions follow the loop.
  SkinnyShared& shared = SharedOf(list);
  const int warp = UniformWarp();
  if (warp < list.early_passes) shared.EarlyPass(warp) = {list, block, row, warp};
  const int own_row = kMmaRows - 1 - warp;  // Whose RMS it finds.
  const Normed& x = gemm.input.x;
  const int input_row = block.InputRow(row);
  const int normed_row = __shfl_sync(kAllLanes, x.squares != nullptr ? input_row : -1, own_row * 4);
  if (Lane() == own_row * 4) {
    shared.output_rows[own_row] = row;
    shared.row_scales[own_row] = MissingFactor(gemm.weights.dequantizer);
  }

  const WarpLayout layout(list, block);
  if (warp == kMaxEarlyPasses) {
    shared.passes = CeilDiv(layout.tiles << RowBits(row), int{kMmaRows});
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
  float sums[2][4] = {};
  const auto multiply = [&]<typename Format, int kTiles>(std::type_identity<WarpGemm<Format, kTiles>>) {
    WarpGemm<Format, kTiles> stream(memory, list.staged_rows, gemm.weights, matrix, layout.first_tile + tile,
                                    first_unit, units, input);
    stream.StartWeights(opened, block_index < list.paced_blocks ? 2 : kMaxRingStages);
    if (__builtin_expect(!has_inputs, false)) AwaitInputTiles(block);
    gemm.independent ? ReleaseSuccessor() : AwaitPredecessor();
    stream.StartInputs();
    if (normed_row >= 0) {
      const float scale = InverseRms(x, normed_row);
      if (Lane() == own_row * 4) SharedOf(list).row_scales[own_row] *= scale;
    }
    float own[kTiles][4] = {};
    stream.Run(own);
    memcpy(sums, own, sizeof own);
  };
  WithDequantizer<kSet>(gemm.weights, [&]<typename Format>(std::type_identity<Format>) {
    if constexpr (Format::kUnitsTogether == 2) {
      if (gemm.warp_tiles == 2) return multiply(std::type_identity<WarpGemm<Format, 2>>{});
    }
    multiply(std::type_identity<WarpGemm<Format, 1>>{});
  });
  RunEpilogue(list, sums);
}

}  // namespace winnow::cuda
