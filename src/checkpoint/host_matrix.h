#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numeric.h"
#include "checkpoint/encoding.h"

namespace winnow {

// A scale's bits, as an unsigned number, and its value.
WINNOW_PORTABLE float ScaleValue(ScaleType type, uint32_t bits) {
  if (type == ScaleType::kF32) return std::bit_cast<float>(bits);
  if (type == ScaleType::kFp8) return ToFloat(Fp8{static_cast<uint8_t>(bits)});
  if (type == ScaleType::kE8m0) return ToFloat(E8m0{static_cast<uint8_t>(bits)});
  const auto half = static_cast<uint16_t>(bits);
  return type == ScaleType::kBf16 ? ToFloat(Bf16{half}) : ToFloat(F16{half});
}

// A window onto a row-major matrix W[output, input], which it does not own. See Encoding for its values.
struct HostMatrix {
  Encoding encoding;
  int rows = 0;
  int cols = 0;
  const std::byte* codes = nullptr;  // At any alignment.
  size_t code_stride = 0;            // Bytes from one row to the next.

  // For quantised formats. The tables start at the window's first group.
  const std::byte* scales = nullptr;     // [.., group_stride] At any alignment. FP8 scales are never negative.
  const uint8_t* zero_points = nullptr;  // [.., group_stride] If the encoding has them.
  const int32_t* group_of = nullptr;     // [cols] If it is scattered. Each is below ceil(cols / group_cols).
  int group_stride = 0;
  float factor = 1;   // Only FP8 scales come with another.
  int first_row = 0;  // Where the window starts within its first group.

  WINNOW_PORTABLE size_t RowBytes() const { return static_cast<size_t>(cols) * BitsPerWeight(encoding.format) / 8; }
  WINNOW_PORTABLE const std::byte* Row(int row) const { return codes + row * code_stride; }

  WINNOW_PORTABLE uint32_t Code(int row, int col) const { return Code(row, col, BitsPerWeight(encoding.format)); }

  // For loops that know the format's width when they are compiled.
  WINNOW_PORTABLE uint32_t Code(int row, int col, int bits) const {
    return bits == 4 ? Unsigned(Row(row), col / 2, 1) >> col % 2 * 4 & 0xF : Unsigned(Row(row), col, bits / 8);
  }

  WINNOW_PORTABLE int Group(int col) const { return encoding.scattered ? group_of[col] : col / encoding.group_cols; }

  WINNOW_PORTABLE uint32_t ScaleBits(int row, int group) const {
    return Unsigned(scales, Entry(row, group), ScaleBytes(encoding.scale_type));
  }

  WINNOW_PORTABLE int ZeroPoint(int row, int group) const {
    return encoding.zero_points ? zero_points[Entry(row, group)] : encoding.DefaultZeroPoint();
  }

  // The weight. Too slow for anything but a few of them, or a test.
  float Value(int row, int col) const {
    const uint32_t code = Code(row, col);
    if (encoding.format == WeightFormat::kBf16) return ToFloat(Bf16{static_cast<uint16_t>(code)});
    if (encoding.format == WeightFormat::kF16) return ToFloat(F16{static_cast<uint16_t>(code)});
    auto value = static_cast<float>(static_cast<int>(code) - ZeroPoint(row, Group(col)));
    if (encoding.format == WeightFormat::kFp8) value = ToFloat(Fp8{static_cast<uint8_t>(code)});
    if (encoding.format == WeightFormat::kFp4) value = ToFloat(Fp4{static_cast<uint8_t>(code)});
    return value * ScaleValue(encoding.scale_type, ScaleBits(row, Group(col))) * factor;
  }

  HostMatrix SliceRows(int first, int count) const {
    HostMatrix slice = *this;
    slice.rows = count;
    slice.codes = Row(first);
    if (!encoding.IsQuantized()) return slice;
    slice.scales += Entry(first, 0) * ScaleBytes(encoding.scale_type);
    if (encoding.zero_points) slice.zero_points += Entry(first, 0);
    slice.first_row = (first_row + first) % encoding.group_rows;
    return slice;
  }

  // The index in the tables.
  WINNOW_PORTABLE size_t Entry(int row, int group) const {
    return static_cast<size_t>((first_row + row) / encoding.group_rows) * group_stride + group;
  }

 private:
  WINNOW_PORTABLE static uint32_t Unsigned(const std::byte* array, size_t index, int bytes) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; ++i) value |= static_cast<uint32_t>(array[index * bytes + i]) << 8 * i;
    return value;
  }
};

}  // namespace winnow
