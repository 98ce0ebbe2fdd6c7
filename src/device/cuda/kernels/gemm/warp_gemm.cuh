#pragma once

#include <type_traits>

#include "device/cuda/kernels/gemm/common.cuh"

// One warp's part of a GEMM of few rows. Weights are the tensor cores' A operand and rows the B operand. The warp
// streams its own run of units through its own ring in shared memory, so the loop has no block barrier, and the ring
// fills while the kernel before this one still runs.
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

}  // namespace winnow::cuda
