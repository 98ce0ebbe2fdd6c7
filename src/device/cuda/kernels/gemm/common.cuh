#pragma once

#include <algorithm>

#include "device/cuda/kernels/gemm/gemm.h"
#include "device/cuda/kernels/quant/dequantizers.cuh"

// The arithmetic of a GEMM. The skinny, sm80 and small-M kernels all do theirs in the same order, and so
// agree bit for bit: each split's units are summed in order, and then the splits in order.
namespace winnow::cuda {

// A row's activations for one unit, in pieces of 16 bytes.
inline constexpr int kUnitChunks = kUnitCols * sizeof(Bf16) / sizeof(uint4);
using Line = uint4[kUnitChunks];

// So eight lines' same chunk lie in different banks. See also SharedOperand.
__device__ inline uint4& Swizzled(Line* lines, int row, int chunk) { return lines[row][chunk ^ (row % kUnitChunks)]; }

// Units of kTiles tiles on their way through shared memory. One warp fetches them and reads them.
template <typename Format, int kTiles, int kStages>
struct alignas(128) WeightRing {
  uint4 pieces[kStages][kTiles][Format::kPieces][kWarpSize];
  std::byte records[kStages][kTiles][std::max(Format::kRecordBytes, 1)];
};

// Walks along kTiles neighbouring tiles with the dequantizer `Format`. Past the matrix's last tile it repeats that one,
// whose sums go unused.
template <typename Format, int kTiles>
class WeightCursor {
 public:
  __device__ WeightCursor(const PackedMatrix& weights, int matrix, int first_tile, int first_unit)
      : decoder_(weights, matrix), first_unit_(first_unit) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles_[i] = min(first_tile + i, weights.tiles - 1);
      const uint64_t unit = weights.UnitIndex(matrix, tiles_[i], first_unit);
      codes_[i] = reinterpret_cast<const uint4*>(weights.codes) + unit * (decoder_.Pieces() * kWarpSize) + Lane();
      records_[i] =
          weights.records + uint64_t{weights.RecordIndex(matrix, tiles_[i], 0)} * Format::kRecordBytes + RecordOffset();
      decoder_.Prefetch(tiles_[i]);
    }
  }

  // Starts to copy a unit, if it `exists`. They are counted from the first, and must be taken in order.
  template <typename Ring>
  __device__ void Fetch(int unit, bool exists, Ring& ring, int stage) {
    Fetch(unit, exists, ring, stage, [](bool wanted, uint4* to, const uint4* from) { CopyAsyncIf(wanted, to, from); });
  }

  template <typename Ring, typename Copy>
  __device__ void Fetch(int unit, bool exists, Ring& ring, int stage, Copy copy_codes) {
    const int record = ((first_unit_ + unit) >> decoder_.RecordShift()) * Format::kRecordBytes;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Format::kPieces; ++i) {
        copy_codes(exists && i < decoder_.Pieces(), &ring.pieces[stage][tile][i][Lane()], codes_[tile] + i * kWarpSize);
      }
      codes_[tile] += decoder_.Pieces() * kWarpSize;
      if constexpr (Format::kRecordBytes > 0) {
        CopyAsyncIf(exists && Lane() * kPartBytes < Format::kRecordBytes,
                    reinterpret_cast<RecordPart*>(ring.records[stage][tile] + RecordOffset()),
                    reinterpret_cast<const RecordPart*>(records_[tile] + static_cast<unsigned>(record)));
      }
    }
  }

  template <typename Ring>
  __device__ WeightsOf<Format> Read(int unit, const Ring& ring, int stage, int tile) const {
    return decoder_.Decode(
        {&ring.pieces[stage][tile][0][Lane()], ring.records[stage][tile], tiles_[tile], first_unit_ + unit});
  }

 private:
  // What one lane copies of a record.
  using RecordPart = std::conditional_t<Format::kRecordBytes == sizeof(uint2), uint2, uint4>;
  static constexpr int kPartBytes = sizeof(RecordPart);
  __device__ static int RecordOffset() { return Format::kRecordBytes > kPartBytes ? Lane() * kPartBytes : 0; }

  Format decoder_;
  int first_unit_;
  int tiles_[kTiles];
  const uint4* codes_[kTiles];
  const std::byte* records_[kTiles];
};

// The largest magnitude among eight BF16 values, as the bits of a float. Those compare as magnitudes do, and NaN wins.
__device__ inline int PeakBits(uint4 octet) {
  int peak = 0;
#pragma unroll
  for (const uint32_t pair : {octet.x, octet.y, octet.z, octet.w}) {
    peak = max(peak, static_cast<int>(max(pair & 0x7FFF0000, pair << 16 & 0x7FFF0000)));
  }
  return peak;
}

// What the epilogue needs to know of a row.
struct EpilogueRow {
  int row;
  float scale;
};

// One block's part of a GemmList.
struct GemmBlock {
  const Gemm& gemm;
  int tile_block;
  int batch;
  int group;

  // The row that the group's i-th of `size` writes, or -1.
  __device__ int OutputRow(int size, int i) const {
    const int at = group * size + i;
    if (gemm.groups.pairs != nullptr) return __ldcg(gemm.groups.pairs + at);
    return at < gemm.rows ? at : -1;
  }

  __device__ int InputRow(int output_row) const {
    if (output_row < 0) return -1;
    if (gemm.groups.pairs != nullptr) return gemm.pairs_per_input_row.Quotient(output_row);
    return gemm.input.index != nullptr ? gemm.input.index[output_row] : output_row;
  }

  __device__ const Bf16* Input(int input_row, int col) const {
    if (input_row < 0) return nullptr;
    return gemm.input.x.values + int64_t{input_row} * gemm.input.row_stride + batch * gemm.input.batch_stride + col;
  }

  __device__ bool HasInputs() const {
    return gemm.input_tiles == nullptr || ReadCount(gemm.input_tiles + group) == gemm.all_input_tiles;
  }

  // With the scale that LaunchRowScales has left, if any.
  __device__ EpilogueRow Ending(int output_row) const {
    if (gemm.row_scales == nullptr || output_row < 0) return {output_row, 1};
    return {output_row, gemm.row_scales[gemm.groups.pairs != nullptr ? InputRow(output_row) : output_row]};
  }

  // -1 for a group that routing left empty.
  __device__ int MatrixIndex() const {
    return gemm.groups.expert != nullptr ? __ldcg(gemm.groups.expert + group) : batch;
  }
};

// Which of the list's GEMMs a block belongs to.
__device__ inline int FindGemm(const GemmList& list, int block) {
  int found = 0;
#pragma unroll
  for (int i = 1; i < GemmList::kCapacity; ++i) found += block >= list.first_blocks[i];
  return found;
}

// With `rows_first`, neighbouring blocks share weights instead of rows. Expert groups never do, so that the empty ones
// come last.
__device__ inline GemmBlock FindBlock(const GemmList& list, int block, bool rows_first) {
  const int found = FindGemm(list, block);
  const GemmList::Entry& entry = list.entries[found];
  const int local = block - list.first_blocks[found];
  rows_first = rows_first && entry.gemm.groups.expert == nullptr;
  const Divisor& inner = rows_first ? entry.groups : entry.group_blocks;
  const int quotient = inner.Quotient(local);
  const int remainder = local - quotient * inner.value();
  const int rest = rows_first ? quotient : remainder;
  const int batch = entry.tile_blocks.Quotient(rest);
  return {entry.gemm, rest - batch * entry.tile_blocks.value(), batch, rows_first ? remainder : quotient};
}

__device__ inline int GemmIndex(const GemmList& list, const GemmBlock& block) {
  return static_cast<int>(reinterpret_cast<const GemmList::Entry*>(&block.gemm) - list.entries);
}

// Without those of the empty groups, which LaunchPermute has counted.
__device__ inline int ListedBlocks(const GemmList& list) {
  const GemmList::Entry& last = list.entries[list.count - 1];
  const int32_t* groups = last.gemm.groups.count;
  return groups != nullptr ? list.first_blocks[list.count - 1] + *groups * last.group_blocks.value() : list.blocks;
}

// The tiles and units that an sm80 block or a small-M job multiplies.
struct BlockShare {
  int first_tile;
  int part;
  int first_unit;
  int end_unit;
};

__device__ inline BlockShare ShareOf(const GemmBlock& block, int block_tiles) {
  const Gemm& gemm = block.gemm;
  const int part = block.tile_block % gemm.parts;
  const int units = gemm.parts > 1 ? gemm.RunUnits() : gemm.weights.units;
  return {block.tile_block / gemm.parts * block_tiles, part, part * units, min((part + 1) * units, gemm.weights.units)};
}

// Where a lane's sums of one tile and kMmaRows rows wait for the other parts'. Those follow, kWarpSize apart.
__device__ inline float4* PartialSums(const Gemm& gemm, int batch, int tile, int row_tile) {
  const int at = (batch * CeilDiv(gemm.rows, int{kMmaRows}) + row_tile) * gemm.weights.tiles + tile;
  return reinterpret_cast<float4*>(gemm.partial_sums) + at * gemm.parts * kWarpSize + Lane();
}

// A whole warp calls this.
__device__ inline EpilogueRow EpilogueRowOf(const GemmBlock& block, int output_row) {
  const Normed& x = block.gemm.input.x;
  return {output_row, x.squares != nullptr && output_row >= 0 ? InverseRms(x, block.InputRow(output_row)) : 1};
}

// One tile's sums for kMmaRows rows, turned in shared memory so that a lane gets four outputs of one row.
struct alignas(16) SumTile {
  float values[kMmaRows][kTileRows + 4];  // Padded against bank conflicts.

  __device__ void Write(const float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[Lane() % 4 * 2 + i % 2][Lane() / 4 + i / 2 * 8] = sums[i];
  }

  __device__ const float* Place(int row) const { return &values[row][Lane() % 4 * 4]; }
  __device__ float4 Read() const { return Load4(Place(Lane() / 4)); }
};

// The epilogue, for four outputs of one row. Four neighbouring lanes have a tile. Like a HiddenStore, it can be made
// early. A negative row or a tile past the last stores nothing.
class TileStore {
 public:
  TileStore() = default;

  __device__ TileStore(const GemmBlock& block, int tile, int row) : epilogue_(block.gemm.output.epilogue) {
    const GemmOutput& out = block.gemm.output;
    const int col = Lane() % 4 * 4;
    const int output = tile * kTileRows + col;
    count_ = static_cast<int16_t>(row < 0 ? 0 : min(block.gemm.weights.rows - output, 4));
    const int64_t start = int64_t{row} * out.row_stride + block.batch * out.batch_stride;
    if (epilogue_ == Epilogue::kHidden) {
      hidden_ = {out.hidden, out.norm, out.add, count_ > 0 ? row : -1, output};
    } else if (epilogue_ == Epilogue::kFloat) {
      to_ = static_cast<float*>(out.values) + start + output;
    } else if (epilogue_ == Epilogue::kBf16) {
      to_ = static_cast<Bf16*>(out.values) + start + output;
    } else {
      to_ = static_cast<Bf16*>(out.values) + start + tile * (kTileRows / 2) + col;
      limit_ = out.limit;
      if (col >= kTileRows / 2) count_ = 0;
    }
  }

  // A whole warp calls it.
  __device__ void operator()(float4 values) const {
    if (epilogue_ == Epilogue::kHidden) return hidden_(values);
    if (epilogue_ == Epilogue::kFloat) {
      auto* const to = static_cast<float*>(to_);
      if (count_ > 0) to[0] = values.x;
      if (count_ > 1) to[1] = values.y;
      if (count_ > 2) to[2] = values.z;
      if (count_ > 3) to[3] = values.w;
      return;
    }
    if (epilogue_ == Epilogue::kGated) {
      const float4 up = ShuffleXor(values, 2);
      values = {Swiglu(values.x, up.x, limit_), Swiglu(values.y, up.y, limit_), Swiglu(values.z, up.z, limit_),
                Swiglu(values.w, up.w, limit_)};
    }
    if (count_ > 0) Store4(static_cast<Bf16*>(to_), values);
  }

 private:
  Epilogue epilogue_ = Epilogue::kFloat;
  int16_t count_ = 0;
  float limit_ = 0;
  void* to_ = nullptr;
  HiddenStore hidden_;
};

// A whole warp calls it, each lane with four outputs of row lane / 4.
__device__ inline void StoreTile(const GemmBlock& block, int tile, EpilogueRow epilogue_args, float4 sums) {
  TileStore(block, tile, epilogue_args.row)(sums * epilogue_args.scale);
}

// The same for sums as the tensor cores leave them. `turned` is the warp's own.
__device__ inline void StoreSums(const GemmBlock& block, int tile, EpilogueRow epilogue_args, float4 sums,
                                 SumTile& turned) {
  __syncwarp();
  turned.Write({sums.x, sums.y, sums.z, sums.w});
  __syncwarp();
  StoreTile(block, tile, {epilogue_args.row, epilogue_args.scale * MissingFactor(block.gemm.weights.dequantizer)},
            turned.Read());
}

}  // namespace winnow::cuda
