#include "device/cuda/matrix_layout.h"

#include <bit>
#include <limits>

#include "base/error.h"

namespace winnow::cuda {
namespace {

int RecordBytes(Dequantizer dequantizer, bool zero_points) {
  const int group_bytes = IntegerRecordBytes(zero_points);
  if (dequantizer == Dequantizer::kInt8 || dequantizer == Dequantizer::kInt4) return group_bytes;
  if (dequantizer == Dequantizer::kInt4By32) return 2 * group_bytes;
  if (dequantizer == Dequantizer::kFp4) return sizeof(Fp4Record);
  if (dequantizer == Dequantizer::kMxfp4) return sizeof(Mxfp4Record);
  return dequantizer == Dequantizer::kFp8 ? sizeof(Fp8Record) : 0;
}

// With a null `start`, only `bytes` means anything.
PackedMatrix LayOut(const MatrixShape& shape, std::byte* start, size_t& bytes) {
  const auto take = [&]<typename T>(T*& array, size_t per_matrix) {
    array = start != nullptr ? reinterpret_cast<T*>(start + bytes) : nullptr;
    bytes += RoundUp<size_t>(shape.count * per_matrix * sizeof(T), 256);
  };
  const Encoding& encoding = shape.encoding;
  const Dequantizer dequantizer = ChooseDequantizer(shape);
  const int tiles = CeilDiv(shape.rows, kTileRows);
  const int units = shape.cols / kUnitCols;
  WINNOW_CHECK(int64_t{shape.count} * tiles * units <= std::numeric_limits<int>::max());  // A terabyte, at least.
  PackedMatrix packed{.dequantizer = dequantizer,
                      .format = encoding.format,
                      .scale_type = encoding.scale_type,
                      .zero_points = encoding.zero_points,
                      .gated = shape.gated,
                      .transposed = shape.transposed,
                      .rows = shape.rows,
                      .tiles = tiles,
                      .all_tiles = tiles * shape.count,
                      .units = units,
                      .tile_stride = units,
                      .matrix_stride = tiles * units,
                      .record_bytes = RecordBytes(dequantizer, encoding.zero_points)};
  take(packed.codes, static_cast<size_t>(packed.matrix_stride) * UnitBytes(encoding.format));

  if (dequantizer == Dequantizer::kInt8 || dequantizer == Dequantizer::kInt4) {
    packed.record_shift = std::bit_width(static_cast<unsigned>(encoding.group_cols - 1) / kUnitCols);
  }
  packed.tile_records = CeilDiv(units, 1 << packed.record_shift);
  take(packed.records, static_cast<size_t>(tiles) * packed.tile_records * packed.record_bytes);
  if (dequantizer == Dequantizer::kFp4) take(packed.factors, 1);
  if (!packed.HasTable()) return packed;

  ScaleTable& table = packed.table;
  table.lines = shape.transposed ? shape.cols : tiles * kTileRows;
  table.places = shape.transposed ? shape.rows : shape.cols;
  table.groups = CeilDiv(table.places, encoding.group_cols);
  table.whole_tiles =
      shape.transposed && !encoding.scattered && (table.groups == 1 || encoding.group_cols % kTileRows == 0);
  const size_t entries = static_cast<size_t>(table.groups) * table.lines;
  WINNOW_CHECK(table.groups <= std::numeric_limits<uint16_t>::max() && entries <= std::numeric_limits<int>::max());
  take(table.scales, entries);
  if (encoding.zero_points) take(table.zero_points, entries);
  take(table.group_of, size_t{2} * table.places);
  return packed;
}

}  // namespace

size_t PackedBytes(const MatrixShape& shape) {
  size_t bytes = 0;
  LayOut(shape, nullptr, bytes);
  return bytes;
}

PackedMatrix Packed(const Matrix& matrix) {
  size_t bytes = 0;
  return LayOut(matrix.shape, matrix.data, bytes);
}

}  // namespace winnow::cuda
