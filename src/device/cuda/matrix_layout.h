#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/config.h"
#include "device/cuda/dispatch.h"

// How weights lie in GPU memory. The codes come first, as [matrix][tile][unit]. A gated matrix has gate rows in the
// upper half of each tile, and their up rows in the lower.
//
// A unit is a few pieces of 512 bytes, of which each lane of a warp takes 16, already in the order of its tensor-core
// operands. Lane (g, t) gets four octets: one of row g and one of row g + 8, then the same 32 columns further on. An
// octet is the t-th pair of every eight of those columns.
namespace winnow::cuda {

inline constexpr int kOctet = 8;
inline constexpr int kLaneOctets = 4;

// Packed columns count along the octets. This gives the matrix's own column for one, and is its own inverse.
WINNOW_PORTABLE constexpr int SourceColumn(int packed) {
  return (packed & ~30) | (packed & 6) << 2 | (packed & 24) >> 2;
}

// The scales that travel with a unit's codes are its record. A pair is for the tile's upper half and for its lower.
struct alignas(8) Fp8Record {
  float scales[2];
};

struct alignas(16) Fp4Record {
  Fp8 scales[kOctet][kLaneOctets][2];  // By g, the lane's octet, and its half.
};

struct alignas(16) Mxfp4Record {
  E8m0 scales[kOctet][kLaneOctets];  // By g and the lane's octet.
};

// For one group of inputs, so a unit may have two, or share one. Without zero points it ends where they would start.
struct alignas(16) IntegerRecord {
  uint16_t scales[kOctet][2];
  uint8_t zero_points[kOctet][2];
};

WINNOW_PORTABLE constexpr int IntegerRecordBytes(bool zero_points) {
  return zero_points ? sizeof(IntegerRecord) : offsetof(IntegerRecord, zero_points);
}

// In place of records, for the dequantizers that look up each weight's scale. A line is a row of the source, and a
// place one of its columns. Whichever of them runs along the sum is in packed order.
struct ScaleTable {
  float* scales = nullptr;         // [matrix, groups, lines] Those of integers are divided by kIntegerStep.
  uint8_t* zero_points = nullptr;  // The same, or null.
  uint16_t* group_of = nullptr;    // [matrix, 2, places] The second is for a gated matrix's up rows.
  int groups = 0;
  int lines = 0;
  int places = 0;
  bool whole_tiles = false;  // Transposed, each tile lies within a group.

  WINNOW_PORTABLE uint16_t* GroupsOf(int matrix, bool up) const { return group_of + (2LL * matrix + up) * places; }
  WINNOW_PORTABLE int64_t Entry(int matrix, int group, int line) const {
    return (int64_t{matrix} * groups + group) * lines + line;
  }
};

struct PackedMatrix {
  Dequantizer dequantizer = Dequantizer::kBf16;
  WeightFormat format = WeightFormat::kBf16;
  ScaleType scale_type = ScaleType::kF32;
  bool zero_points = false;
  bool gated = false;
  bool transposed = false;

  std::byte* codes = nullptr;
  int rows = 0;
  int tiles = 0;
  int all_tiles = 0;      // Of all the matrices.
  int units = 0;          // That one output sums over.
  int tile_stride = 0;    // In units.
  int matrix_stride = 0;  // In units.

  std::byte* records = nullptr;  // [matrix][tile][tile_records]
  int record_bytes = 0;
  int record_shift = 0;  // 2 to this power units share a record.
  int tile_records = 0;
  Fp8Record* factors = nullptr;  // [matrix] For Dequantizer::kFp4.
  ScaleTable table;

  WINNOW_PORTABLE bool HasTable() const {
    return dequantizer == Dequantizer::kTabled || dequantizer == Dequantizer::kTransposed;
  }

  WINNOW_PORTABLE uint32_t UnitIndex(int matrix, int tile, int unit) const {
    return matrix * matrix_stride + tile * tile_stride + unit;
  }

  WINNOW_PORTABLE uint32_t RecordIndex(int matrix, int tile, int unit) const {
    return (matrix * tiles + tile) * tile_records + (unit >> record_shift);
  }

  WINNOW_PORTABLE std::byte* Codes(int matrix, int tile, int unit) const {
    return codes + size_t{UnitIndex(matrix, tile, unit)} * UnitBytes(format);
  }

  WINNOW_PORTABLE std::byte* Record(int matrix, int tile, int unit) const {
    return records + size_t{RecordIndex(matrix, tile, unit)} * record_bytes;
  }
};

size_t PackedBytes(const MatrixShape& shape);
PackedMatrix Packed(const Matrix& matrix);

}  // namespace winnow::cuda
