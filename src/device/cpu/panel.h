#pragma once

#include <cstddef>
#include <cstdint>

#include "checkpoint/host_matrix.h"
#include "device/tensors.h"

// The CPU's layout of weights. A matrix is cut into panels of 64 outputs, each stored input by input, so that a GEMM
// streams through memory with one output in each SIMD lane. The lanes never mix, so the order of an output's sum does
// not depend on how a kernel is blocked. A GPU reads offloaded experts in this layout too.
namespace winnow::cpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kBlockCols = kColumnStep;
inline constexpr int kLeastDepth = 16;  // Of a run of inputs that share their scales.

// Integer and FP4 codes are stored two inputs at a time, one in each half of so many 32-bit words. Field n of word i's
// halves is output n * PairWords + i.
WINNOW_PORTABLE constexpr int PairWords(int bits) { return kPanelRows * bits / 16; }
inline constexpr int kFp4Flip = 0xF;  // FP4 codes are stored with these bits inverted.

// Twice an FP4 value is a whole number, which this offset makes unsigned.
inline constexpr int kFp4Offset = 12;
WINNOW_PORTABLE constexpr int RaisedFp4(uint32_t code) {
  const auto doubled = static_cast<int>(kDoubledFp4 >> code % 8 * 4 & 0xF);
  return code < 8 ? kFp4Offset + doubled : kFp4Offset - doubled;
}

// FP8 codes are read by way of half precision, which gives their values divided by this.
inline constexpr float kFp8ReadFactor = 256;

// A panel's scales and zero points. A line of the table serves `run` inputs, and an entry of it `repeat` outputs.
struct PanelTable {
  int run = 0;
  int repeat = 1;  // 1, or from 16 to kPanelRows.
  ScaleType scale_type = ScaleType::kF32;
  std::byte* scales = nullptr;     // [lines, kPanelRows / repeat]
  uint8_t* zero_points = nullptr;  // The same, if the encoding has them.
  int32_t* line_of = nullptr;      // [cols] If its inputs are scattered among the lines.
  float* factor = nullptr;

  WINNOW_PORTABLE int Entries() const { return kPanelRows / repeat; }
  WINNOW_PORTABLE int Line(int col) const { return line_of != nullptr ? line_of[col] : col / run; }
  // Whether its groups are long enough for scales to be applied to their sums, and not to each weight.
  WINNOW_PORTABLE bool HasRuns() const { return line_of == nullptr && run % kLeastDepth == 0; }

  WINNOW_PORTABLE uint32_t ScaleBits(int entry) const {
    if (ScaleBytes(scale_type) == 1) return static_cast<uint8_t>(scales[entry]);
    if (ScaleBytes(scale_type) == 2) return reinterpret_cast<const uint16_t*>(scales)[entry];
    return reinterpret_cast<const uint32_t*>(scales)[entry];
  }
};

struct Panel {
  WeightFormat format = WeightFormat::kBf16;
  int cols = 0;
  std::byte* codes = nullptr;  // [cols, kPanelRows], or in pairs. The table follows them.
  PanelTable table;
  bool block_scaled = false;  // It is FP8 with one FP32 scale for each kBlockCols inputs.

  WINNOW_PORTABLE bool HasPairs() const { return BitsPerWeight(format) < 16 && format != WeightFormat::kFp8; }
  // Whether it multiplies IntegerInputs. Otherwise it takes floats.
  WINNOW_PORTABLE bool TakesIntegers() const { return HasPairs() && table.HasRuns(); }

  // A panel of the same shape that starts elsewhere.
  WINNOW_PORTABLE Panel At(std::byte* start) const {
    Panel moved = *this;
    moved.codes = start;
    moved.table.scales = Move(table.scales, start);
    moved.table.zero_points = Move(table.zero_points, start);
    moved.table.line_of = Move(table.line_of, start);
    moved.table.factor = Move(table.factor, start);
    return moved;
  }

  WINNOW_PORTABLE int ZeroPoint(int entry) const {
    return table.zero_points != nullptr ? table.zero_points[entry] : Encoding{format}.DefaultZeroPoint();
  }

  WINNOW_PORTABLE uint32_t Code(int output, int col) const {
    const int bits = BitsPerWeight(format);
    if (bits == 16) return reinterpret_cast<const uint16_t*>(codes)[col * kPanelRows + output];
    if (!HasPairs()) return static_cast<uint8_t>(codes[col * kPanelRows + output]);
    const int field = output * 16 / kPanelRows / bits;
    const uint32_t word = reinterpret_cast<const uint32_t*>(codes)[(col / 2 - field) * PairWords(bits) + output];
    return (word >> (col % 2 * 16 + field * bits) & ((1U << bits) - 1)) ^ (format == WeightFormat::kFp4 ? kFp4Flip : 0);
  }

 private:
  template <typename T>
  WINNOW_PORTABLE T* Move(T* array, std::byte* start) const {
    return array == nullptr ? nullptr : reinterpret_cast<T*>(start + (reinterpret_cast<std::byte*>(array) - codes));
  }
};

// kBlockCols inputs as pairs of 16-bit integers, in steps of 2^-14 of the largest one's power of two. Inputs within a
// factor of 128 of the largest are exact, and no other moves by over 1/128 of what rounding that one to BF16 may have
// moved it.
struct alignas(64) IntegerInputs {
  int32_t lanes[kBlockCols / 2];
  float step;
  float totals[kBlockCols / kLeastDepth + 1];  // Of the integers before each run.
};

struct alignas(64) FloatInputs {
  float lanes[kBlockCols];
};

// The bytes of a vector that is prepared for the panel, as blocks of one of those two kinds.
WINNOW_PORTABLE size_t PreparedBytes(const Panel& panel) {
  return panel.cols / kBlockCols * (panel.TakesIntegers() ? sizeof(IntegerInputs) : sizeof(FloatInputs));
}

// A product with a prepared vector is the sum, in order, of up to so many splits of its columns. A GPU computes them
// side by side.
inline constexpr int kPanelSplits = 8;
WINNOW_PORTABLE int SplitCols(const Panel& panel) {
  return RoundUp(CeilDiv(panel.cols, kPanelSplits), int{kBlockCols});
}

}  // namespace winnow::cpu
