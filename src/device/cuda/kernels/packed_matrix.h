#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/config.h"
#include "device/cuda/queue.h"
#include "device/device.h"

// How weights lie in GPU memory: [matrix][tile][unit], then for quantised formats two scales for each unit, one for its
// upper eight rows and one for its lower. A gated matrix has gate rows above and their up rows below.
//
// A unit is a few pieces of 512 bytes, of which each lane of a warp takes 16, already in the order of its tensor-core
// operands. Lane (g, t) gets rows g and g + 8 at columns 8t to 8t + 7, then the same 32 columns further on. That is not
// the hardware's order of columns, but a sum does not mind, and it lets a lane read activations 16 bytes at a time.
namespace winnow::cuda {

struct PackedMatrix {
  WeightFormat format = WeightFormat::kBf16;
  std::byte* codes = nullptr;
  float2* scales = nullptr;
  int rows = 0;
  int tiles = 0;
  int units = 0;              // That one output sums over.
  int tile_stride = 0;        // In units.
  int64_t matrix_stride = 0;  // In units.

  WINNOW_PORTABLE int64_t UnitIndex(int matrix, int tile, int unit) const {
    return matrix * matrix_stride + int64_t{tile} * tile_stride + unit;
  }
};

inline size_t UnitCount(const MatrixShape& shape) {
  return static_cast<size_t>(shape.count) * CeilDiv(shape.rows, kTileRows) * (shape.cols / kUnitCols);
}

inline size_t PackedBytes(const MatrixShape& shape) {
  return UnitCount(shape) * (UnitBytes(shape.format) + (shape.format == WeightFormat::kBf16 ? 0 : kUnitScaleBytes));
}

inline PackedMatrix Packed(const Matrix& matrix) {
  const MatrixShape& shape = matrix.shape;
  const int tiles = CeilDiv(shape.rows, kTileRows);
  const int units = shape.cols / kUnitCols;
  return {.format = shape.format,
          .codes = matrix.data,
          .scales = reinterpret_cast<float2*>(matrix.data + UnitCount(shape) * UnitBytes(shape.format)),
          .rows = shape.rows,
          .tiles = tiles,
          .units = units,
          .tile_stride = units,
          .matrix_stride = int64_t{tiles} * units};
}

// Some rows of a HostMatrix, copied to the GPU.
inline constexpr int kStagedBlock = 64;
struct StagedRows {
  const std::byte* codes = nullptr;  // [rows, cols]
  const float* scales = nullptr;     // One for each block of kStagedBlock x kStagedBlock.
  int first_row = 0;                 // A multiple of kStagedBlock.
  int rows = 0;
  int cols = 0;
};

void LaunchPack(Queue& queue, const Matrix& matrix, int index, const StagedRows& source, Placement placement);

void LaunchRandomize(Queue& queue, const Matrix& matrix, float deviation, uint64_t key);
void LaunchRandomize(Queue& queue, Bf16* values, size_t count, float deviation, uint64_t key);
void LaunchRandomize(Queue& queue, IndexPage* pages, size_t count, uint64_t key);

}  // namespace winnow::cuda
