#include "device/cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "device/cpu/vector_kernels.h"

namespace winnow::cpu {
namespace {

constexpr size_t kCacheLine = 64;

size_t CodeBytes(const MatrixShape& shape) {
  return static_cast<size_t>(shape.cols) * kPanelRows * BitsPerWeight(shape.format) / 8;
}

bool HasScales(const MatrixShape& shape) { return shape.format != WeightFormat::kBf16; }

size_t PanelBytes(const MatrixShape& shape) {
  return CodeBytes(shape) + (HasScales(shape) ? RoundUp(shape.cols / kBlockCols * sizeof(float), kCacheLine) : 0);
}

// Fills a panel with the `rows` outputs of the source from `first_row` on, and zeros after them.
template <typename Code>
void PackPanel(const Panel& panel, const HostMatrix& source, bool transposed, int first_row, int rows) {
  auto* codes = reinterpret_cast<Code*>(panel.codes);
  if (rows < kPanelRows) std::fill_n(codes, panel.cols * kPanelRows, Code{});
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    Code* block = codes + ptrdiff_t{col} * kPanelRows;
    if (transposed) {
      for (ptrdiff_t c = 0; c < kBlockCols; ++c) {
        const std::byte* from = source.Row(col + static_cast<int>(c)) + first_row * sizeof(Code);
        std::memcpy(block + c * kPanelRows, from, rows * sizeof(Code));
      }
    } else {
      for (int r = 0; r < rows; ++r) {
        Code line[kBlockCols];
        std::memcpy(line, source.Row(first_row + r) + col * sizeof(Code), sizeof line);
        for (int c = 0; c < kBlockCols; ++c) block[c * kPanelRows + r] = line[c];
      }
    }
    if (panel.scales != nullptr) {
      panel.scales[col / kBlockCols] = transposed ? source.Scale(col, first_row) : source.Scale(first_row, col);
    }
  }
}

}  // namespace

Panel PanelOf(const Matrix& matrix, int index, int panel) {
  const MatrixShape& shape = matrix.shape;
  std::byte* codes = matrix.data + (static_cast<size_t>(index) * PanelCount(shape) + panel) * PanelBytes(shape);
  return {shape.format, shape.cols, codes,
          HasScales(shape) ? reinterpret_cast<float*>(codes + CodeBytes(shape)) : nullptr};
}

size_t PackedBytes(const MatrixShape& shape) {
  WINNOW_CHECK(shape.cols % kBlockCols == 0 && (!shape.gated || shape.rows % (2 * kPanelRows) == 0));
  return RoundUp(PanelBytes(shape) * PanelCount(shape) * shape.count, size_t{256});
}

void Pack(ThreadPool& pool, const Matrix& matrix, int index, const HostMatrix& source, Placement placement) {
  const MatrixShape& shape = matrix.shape;
  const bool transposed = placement == Placement::kTransposed;
  const int rows = shape.gated ? shape.rows / 2 : shape.rows;
  WINNOW_CHECK(shape.gated == (placement == Placement::kGate || placement == Placement::kUp));
  WINNOW_CHECK(source.format == shape.format && index >= 0 && index < shape.count);
  WINNOW_CHECK(source.rows == (transposed ? shape.cols : rows) && source.cols == (transposed ? rows : shape.cols));

  const int panels = CeilDiv(rows, kPanelRows);
  const int first_panel = placement == Placement::kUp ? panels : 0;
  const auto pack = shape.format == WeightFormat::kBf16 ? PackPanel<Bf16> : PackPanel<Fp8>;
  pool.For(panels, int64_t{shape.cols} * kPanelRows, [&](int panel, int /*thread*/) {
    const int first_row = panel * kPanelRows;
    pack(PanelOf(matrix, index, first_panel + panel), source, transposed, first_row,
         std::min(kPanelRows, rows - first_row));
  });
}

void PackRandom(ThreadPool& pool, const Matrix& matrix, float deviation, uint64_t key) {
  const MatrixShape& shape = matrix.shape;
  const int panels = PanelCount(shape);
  pool.For(shape.count * panels, int64_t{shape.cols} * kPanelRows, [&](int task, int /*thread*/) {
    const Panel panel = PanelOf(matrix, task / panels, task % panels);
    const int64_t first_row = int64_t{task / panels} * shape.rows + int64_t{task % panels} * kPanelRows;
    for (int64_t col = 0; col < shape.cols; col += kBlockCols) {
      constexpr int kCount = kBlockCols * kPanelRows;
      float block[kCount];
      for (int64_t c = 0; c < kBlockCols; ++c) {
        RandomNormals(key, first_row * shape.cols + col + c, shape.cols, kPanelRows, block + c * kPanelRows);
      }
      if (shape.format == WeightFormat::kBf16) {
        Narrow(block, deviation, kCount, reinterpret_cast<Bf16*>(panel.codes) + col * kPanelRows);
      } else {
        Quantize(block, kRandomFp8Deviation, kCount, reinterpret_cast<Fp8*>(panel.codes) + col * kPanelRows);
        panel.scales[col / kBlockCols] = deviation / kRandomFp8Deviation;
      }
    }
  });
}

}  // namespace winnow::cpu
