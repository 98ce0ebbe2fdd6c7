#pragma once

#include <cstddef>

#include "base/numeric.h"
#include "device/cuda/matrix_layout.h"

namespace winnow::cuda {

// Describes a matrix to Hopper's TMA, which fetches it in boxes, with zeros for what the matrix lacks.
struct alignas(64) TmaDescriptor {
  std::byte opaque[128];
};

// Boxes of kUnitCols columns, which arrive swizzled as a SharedOperand. Returns false if the driver cannot.
bool DescribeRows(TmaDescriptor& map, Bf16* values, int rows, int cols, int row_stride, int box_rows);

// Boxes of some units of some tiles, which arrive tile by tile. A row is a tile, and a column kCodeColumnBytes of it.
inline constexpr int kCodeColumnBytes = 8;
void DescribeCodes(TmaDescriptor& map, const PackedMatrix& weights, int box_units, int box_tiles);

}  // namespace winnow::cuda
