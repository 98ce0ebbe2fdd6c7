#pragma once

#include <cstddef>
#include <cstdint>

namespace winnow {

// How a matrix's values are held in memory. Every format on disk maps to one of these without changing a value.
enum class WeightFormat : uint8_t { kBf16, kFp8 };

constexpr int BitsPerWeight(WeightFormat format) { return format == WeightFormat::kBf16 ? 16 : 8; }

// A window onto a row-major matrix W[output, input] in host memory, which it does not own.
struct HostMatrix {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int cols = 0;
  int first_row = 0;  // Where the window starts in the stored matrix.
  int first_col = 0;

  const std::byte* codes = nullptr;  // The stored matrix, [.., stored_cols], at any alignment.
  int stored_cols = 0;

  // Quantised formats: W = code * scale, with one scale for each block of the stored matrix. Edge blocks are ragged.
  const float* scales = nullptr;  // [.., ceil(stored_cols / block_cols)]
  int block_rows = 1;
  int block_cols = 1;

  size_t StoredRowBytes() const { return static_cast<size_t>(stored_cols) * BitsPerWeight(format) / 8; }

  const std::byte* Row(int row) const {
    return codes + (first_row + row) * StoredRowBytes() + static_cast<size_t>(first_col) * BitsPerWeight(format) / 8;
  }

  float Scale(int row, int col) const {
    const size_t stride = (stored_cols + block_cols - 1) / block_cols;
    return scales[(first_row + row) / block_rows * stride + (first_col + col) / block_cols];
  }

  HostMatrix SliceRows(int first, int count) const {
    HostMatrix slice = *this;
    slice.first_row += first;
    slice.rows = count;
    return slice;
  }
};

}  // namespace winnow
