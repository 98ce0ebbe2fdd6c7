#pragma once

#include <cstddef>

#include "base/numeric.h"

namespace winnow::cuda {

// Describes a matrix to Hopper's copy engine, which fetches it in boxes of kUnitCols columns. They arrive swizzled as a
// SharedOperand, with zeros for rows that the matrix lacks.
struct alignas(64) BoxMap {
  std::byte opaque[128];
};

// Returns false if this CUDA cannot.
bool MapBoxes(BoxMap& map, Bf16* values, int rows, int cols, int row_stride, int box_rows);

}  // namespace winnow::cuda
