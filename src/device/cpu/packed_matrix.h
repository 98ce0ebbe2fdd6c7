#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cpu/thread_pool.h"
#include "device/device.h"

// The CPU's layout of weights. A matrix is cut into panels of 64 outputs, each stored input by input, so that a product
// streams through memory with one output in each SIMD lane. The lanes never mix, so the order of an output's sum does
// not depend on how a kernel is blocked. The last panel is padded, and a gated matrix has its gate panels first.
namespace winnow::cpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kBlockCols = kColumnStep;

struct Panel {
  WeightFormat format = WeightFormat::kBf16;
  int cols = 0;
  std::byte* codes = nullptr;  // [cols, kPanelRows]
  float* scales = nullptr;     // [cols / kBlockCols] Null for BF16.
};

inline int PanelCount(const MatrixShape& shape) { return CeilDiv(shape.rows, kPanelRows); }

// `index` chooses among the matrix's heads or experts.
Panel PanelOf(const Matrix& matrix, int index, int panel);

size_t PackedBytes(const MatrixShape& shape);
void Pack(ThreadPool& pool, const Matrix& matrix, int index, const HostMatrix& source, Placement placement);
void PackRandom(ThreadPool& pool, const Matrix& matrix, float deviation, uint64_t key);

// Random FP8 codes have this deviation, which keeps RandomNormal's bound of 3.5 within their range.
inline constexpr float kRandomFp8Deviation = 128;

}  // namespace winnow::cpu
