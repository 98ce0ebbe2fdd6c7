#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cpu/thread_pool.h"
#include "device/device.h"

// The CPU's layout of weights. A matrix is cut into panels of 64 outputs, each stored input by input, so that a GEMM
// streams through memory with one output in each SIMD lane. The lanes never mix, so the order of an output's sum does
// not depend on how a kernel is blocked. The last panel is padded, and a gated matrix has its gate panels first.
namespace winnow::cpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kBlockCols = kColumnStep;

// Integer and FP4 codes are stored two inputs at a time, one in each half of so many 32-bit words. Field n of word i's
// halves is output n * PairWords + i.
constexpr int PairWords(int bits) { return kPanelRows * bits / 16; }
inline constexpr int kFp4Flip = 0xF;  // FP4 codes are stored with these bits inverted.

// A panel's scales and zero points. A line of the table serves `run` inputs, and an entry of it `repeat` outputs.
struct PanelTable {
  int run = 0;
  int repeat = 1;  // 1, or from 16 to kPanelRows.
  ScaleType scale_type = ScaleType::kF32;
  std::byte* scales = nullptr;     // [lines, kPanelRows / repeat]
  uint8_t* zero_points = nullptr;  // The same, if the encoding has them.
  int32_t* line_of = nullptr;      // [cols] If its inputs are scattered among the lines.
  float* factor = nullptr;

  int Entries() const { return kPanelRows / repeat; }
};

struct Panel {
  WeightFormat format = WeightFormat::kBf16;
  int cols = 0;
  std::byte* codes = nullptr;  // [cols, kPanelRows], or in pairs.
  PanelTable table;
  bool block_scaled = false;  // It is FP8 with one FP32 scale for each kBlockCols inputs.
};

inline int PanelCount(const MatrixShape& shape) { return CeilDiv(shape.rows, kPanelRows); }

// `index` chooses among the matrix's heads or experts.
Panel PanelOf(const Matrix& matrix, int index, int panel);

size_t PackedBytes(const MatrixShape& shape);
void Pack(ThreadPool& pool, const Matrix& matrix, int index, const HostMatrix& source, Placement placement);
void PackRandom(ThreadPool& pool, const Matrix& matrix, float deviation, uint64_t key);

}  // namespace winnow::cpu
