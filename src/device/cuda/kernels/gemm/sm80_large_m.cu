// GEMMs of hundreds of rows, on any GPU. A block makes 256 outputs of up to 144 rows, and stages those rows in shared
// memory. Each warp has two tiles of its own, so it loads their codes straight into registers, a unit ahead, and
// dequantises each weight only once for all the rows.

#include "device/cuda/kernels/gemm/common.cuh"
#include "device/cuda/kernels/quant/rounded_weights.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = kSm80LargeMTiles / kSm80WarpTiles;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowTiles = kSm80LargeMRows / kMmaRows;
constexpr int kStages = 4;
constexpr int kEpilogueRowTiles = 6;  // That go through shared memory at a time.
static_assert(kRowTiles % kEpilogueRowTiles == 0);

using Sums = float[kRowTiles][kSm80WarpTiles][4];

struct Params {
  GemmList list;
  int rows;  // The most in a block.
};

struct Ring {
  Line inputs[kStages][kSm80LargeMRows];
  uint2 records[kStages][kSm80LargeMTiles][kMaxRecordBytes / sizeof(uint2)];
};

union Shared {
  Ring ring;
  SumTile sums[kWarps][kEpilogueRowTiles * kSm80WarpTiles];
};
static_assert(sizeof(Shared) + kSm80LargeMRows * (sizeof(EpilogueRow) + sizeof(int)) <= kPortableDynamicBytes);

__device__ Shared& SharedMemory() { return *reinterpret_cast<Shared*>(DynamicShared()); }
__device__ int FirstTile(const GemmBlock& block) { return block.tile_block * kSm80LargeMTiles; }

// Copies the rows, and the scales of the block's tiles, into the ring.
class Fetcher {
 public:
  __device__ Fetcher(const GemmBlock& block, const int* input_rows)
      : inputs_(reinterpret_cast<const uint4*>(block.Input(0, 0)) + threadIdx.x % kUnitChunks),
        units_(block.gemm.weights.units),
        record_bytes_(block.gemm.weights.record_bytes),
        record_shift_(block.gemm.weights.record_shift) {
    const PackedMatrix& weights = block.gemm.weights;
    const int tile = min(FirstTile(block) + static_cast<int>(threadIdx.x / kTileThreads), weights.tiles - 1);
    records_ = weights.Record(block.MatrixIndex(), tile, 0) + threadIdx.x % kTileThreads * sizeof(uint2);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = i * kRowsAtOnce + threadIdx.x / kUnitChunks;
      const int input = row < kSm80LargeMRows ? input_rows[row] : -1;
      row_starts_[i] = input < 0 ? kNoRow : input * (block.gemm.input.row_stride / kOctet);
    }
  }

  // Past the last unit it takes that one again, which saves a branch.
  __device__ void Fetch(unsigned unit) const {
    Ring& ring = SharedMemory().ring;
    const unsigned stage = unit % kStages;
    unit = min(unit, units_ - 1);
    uint4* const to = &Swizzled(ring.inputs[stage], threadIdx.x / kUnitChunks, threadIdx.x % kUnitChunks);
    const uint4* const from = inputs_ + unit * kUnitChunks;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      CopyAsyncIf(row_starts_[i] != kNoRow, to + i * kThreads, from + row_starts_[i]);
    const unsigned part = threadIdx.x % kTileThreads;
    CopyAsyncIf(part * sizeof(uint2) < record_bytes_, ring.records[stage][threadIdx.x / kTileThreads] + part,
                reinterpret_cast<const uint2*>(records_ + (unit >> record_shift_) * record_bytes_));
    CommitCopies();
  }

 private:
  static constexpr unsigned kNoRow = ~0U;
  static constexpr int kRowsAtOnce = kThreads / kUnitChunks;
  static constexpr int kThreadRows = CeilDiv(kSm80LargeMRows, kRowsAtOnce);
  static constexpr int kTileThreads = kThreads / kSm80LargeMTiles;

  const uint4* inputs_;
  const std::byte* records_;
  unsigned row_starts_[kThreadRows];  // In chunks.
  unsigned units_;
  unsigned record_bytes_;
  int record_shift_;
};

// One of a warp's tiles. Past the matrix's last tile it repeats that one, whose sums go unused.
template <typename Format>
class TileReader {
 public:
  __device__ TileReader(const GemmBlock& block, const Format& dequantizer, int tile)
      : dequantizer_(dequantizer),
        tile_(min(tile, block.gemm.weights.tiles - 1)),
        codes_(reinterpret_cast<const uint4*>(block.gemm.weights.Codes(block.MatrixIndex(), tile_, 0)) + Lane()),
        staged_(Load(0)) {}

  // Takes the units in order. Each one's record must have arrived.
  __device__ Operands Take(int next_unit, bool bf16_scales, const uint2* record) {
    staged_.record = reinterpret_cast<const std::byte*>(record);
    const Operands operands = RoundedWeights(dequantizer_, bf16_scales, staged_);
    staged_ = Load(next_unit);
    return operands;
  }

 private:
  __device__ typename Format::Staged Load(unsigned unit) const {
    return {codes_ + unit * dequantizer_.Pieces() * kWarpSize, nullptr, tile_, static_cast<int>(unit),
            dequantizer_.Pieces()};
  }

  const Format& dequantizer_;
  int tile_;
  const uint4* codes_;
  typename Format::Staged staged_;
};

// 16 rows at a time, which makes four independent chains of MMAs. `meanwhile` fills the gaps between the first ones.
template <typename Work>
__device__ __forceinline__ void MultiplyUnit(const Operands (&weights)[kSm80WarpTiles], Line* inputs, int rows,
                                             Sums& sums, Work meanwhile) {
  const auto load = [&](int row_tile, int half) {
    const uint4& first = Swizzled(inputs, Lane() % 8, half * kUnitChunks / 2 + Lane() / 8);
    return LoadMatrices(reinterpret_cast<const Bf16*>(&first + row_tile * kMmaRows * kUnitChunks));
  };
  UnitInput x[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) x[i].halves[0] = load(i, 0);
#pragma unroll
  for (int r = 0; r < kRowTiles; r += 2) {
    if (r >= 4 && r * kMmaRows >= rows) break;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (r + 2 * half < kRowTiles) x[i].halves[1 - half] = load(r + 2 * half + i, 1 - half);
      }
#pragma unroll
      for (int i = 0; i < 2 * kSm80WarpTiles; ++i)
        weights[i % 2].MultiplyAdd(x[i / 2], sums[r + i / 2][i % 2], half, 1);
    }
    if (r == 0) meanwhile();
  }
}

// A warp dequantises before the barrier, so the first to finish a unit does that while the others still multiply.
template <typename Format, bool kBf16Scales>
__device__ __forceinline__ void Multiply(const GemmBlock& block, const Fetcher& fetcher, int rows, Sums& sums) {
  static_assert(kSm80WarpTiles == 2);
  const Format dequantizer(block.gemm.weights, block.MatrixIndex());
  const int units = block.gemm.weights.units;
  const int own = Warp() * kSm80WarpTiles;
  TileReader<Format> tiles[] = {{block, dequantizer, FirstTile(block) + own},
                                {block, dequantizer, FirstTile(block) + own + 1}};
  Ring& ring = SharedMemory().ring;
  AwaitCopies<kStages - 2>();
  __syncthreads();
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit) {
    const unsigned stage = static_cast<unsigned>(unit) % kStages;
    Operands operands[kSm80WarpTiles];
#pragma unroll
    for (int i = 0; i < kSm80WarpTiles; ++i) {
      operands[i] = tiles[i].Take(min(unit + 1, units - 1), kBf16Scales, ring.records[stage][own + i]);
    }
    AwaitCopies<kStages - 3>();  // The next unit too, for its records.
    __syncthreads();
    MultiplyUnit(operands, ring.inputs[stage], rows, sums, [&] { fetcher.Fetch(unit + kStages - 1); });
  }
}

__device__ __forceinline__ void Store(const GemmBlock& block, const EpilogueRow* epilogue_rows, int rows,
                                      const Sums& sums) {
  SumTile* const turned = SharedMemory().sums[Warp()];
  const int first_tile = FirstTile(block) + Warp() * kSm80WarpTiles;
#pragma unroll
  for (int first = 0; first < kRowTiles; first += kEpilogueRowTiles) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEpilogueRowTiles * kSm80WarpTiles; ++i) turned[i].Write(sums[first + i / 2][i % 2]);
    __syncwarp();
#pragma unroll 1
    for (int r = 0; r < kEpilogueRowTiles && (first + r) * kMmaRows < rows; ++r) {
      const EpilogueRow row = epilogue_rows[(first + r) * kMmaRows + Lane() / 4];
      TileStore stores[kSm80WarpTiles];
#pragma unroll
      for (int i = 0; i < kSm80WarpTiles; ++i) {
        stores[i] = {block, first_tile + i, row.row};
      }
#pragma unroll
      for (int i = 0; i < kSm80WarpTiles; ++i) {
        stores[i](turned[2 * r + i].Read() * row.scale);
      }
    }
  }
}

__global__ __launch_bounds__(kThreads, 1) void Sm80LargeMGemmKernel(const __grid_constant__ Params params) {
  __shared__ EpilogueRow epilogue_rows[kSm80LargeMRows];
  __shared__ int input_rows[kSm80LargeMRows];
  AwaitPredecessor();
  const GemmBlock block = FindBlock(params.list, blockIdx.x, /*rows_first=*/false);
  const int output = threadIdx.x < params.rows ? block.OutputRow(params.rows, threadIdx.x) : -1;
  if (block.MatrixIndex() < 0) return;

  if (threadIdx.x < kSm80LargeMRows) input_rows[threadIdx.x] = block.InputRow(output);
  const int rows = Uniform(__syncthreads_count(output >= 0));
  const Fetcher fetcher(block, input_rows);
  for (int unit = 0; unit < kStages - 1; ++unit) fetcher.Fetch(unit);
  if (threadIdx.x < kSm80LargeMRows) epilogue_rows[threadIdx.x] = block.Ending(output);

  Sums sums = {};
  const PackedMatrix& weights = block.gemm.weights;
  WithDequantizer<Dequantizers::kAll>(weights,
                                      [&]<typename Format>(std::type_identity<Format>) __attribute__((always_inline)) {
                                        if constexpr (requires { Format::kGroups; }) {
                                          if (weights.scale_type == ScaleType::kBf16)
                                            return Multiply<Format, true>(block, fetcher, rows, sums);
                                        }
                                        Multiply<Format, false>(block, fetcher, rows, sums);
                                      });
  AwaitCopies<0>();
  __syncthreads();  // The ring is now free.
  Store(block, epilogue_rows, rows, sums);
}

}  // namespace

void LaunchSm80LargeMGemms(Stream& stream, const GemmKernel& kernel, const GemmList& list) {
  stream.Launch(Sm80LargeMGemmKernel, {dim3(list.blocks), kThreads, sizeof(Shared)}, Params{list, kernel.rows});
}

}  // namespace winnow::cuda
