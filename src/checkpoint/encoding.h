#pragma once

#include <cstdint>

#include "base/numeric.h"

// How a matrix's values are held in memory. Every format on disk maps to one of these without changing a value.
namespace winnow {

// The type of the codes. Integers are unsigned, and FP4 is E2M1. Of two 4-bit codes, the first is the low nibble.
enum class WeightFormat : uint8_t { kBf16, kF16, kFp8, kInt8, kInt4, kFp4 };

enum class ScaleType : uint8_t { kF32, kBf16, kF16, kFp8, kE8m0 };

WINNOW_PORTABLE constexpr int BitsPerWeight(WeightFormat format) {
  if (format == WeightFormat::kBf16 || format == WeightFormat::kF16) return 16;
  return format == WeightFormat::kFp8 || format == WeightFormat::kInt8 ? 8 : 4;
}

WINNOW_PORTABLE constexpr int ScaleBytes(ScaleType type) {
  return type == ScaleType::kF32 ? 4 : type == ScaleType::kBf16 || type == ScaleType::kF16 ? 2 : 1;
}

// A quantised weight is (code - zero point) * scale * factor. Each group of weights has a scale and a zero point, and
// the whole matrix one factor. Groups at the edges are ragged.
struct Encoding {
  WeightFormat format = WeightFormat::kBf16;
  ScaleType scale_type = ScaleType::kF32;
  int group_rows = 1;
  int group_cols = 1;        // The matrix's whole width, for a scale by channel.
  bool zero_points = false;  // Only integers may have them. Otherwise it is DefaultZeroPoint.
  bool scattered = false;    // A table gives each column's group, as after GPTQ in order of activation.

  WINNOW_PORTABLE constexpr bool IsQuantized() const { return BitsPerWeight(format) < 16; }

  WINNOW_PORTABLE constexpr int DefaultZeroPoint() const {
    return format == WeightFormat::kInt8 ? 128 : format == WeightFormat::kInt4 ? 8 : 0;
  }

  // Whether it is FP8 with scales that are constant over squares of this side.
  constexpr bool HasFp8Blocks(int side) const {
    return format == WeightFormat::kFp8 && !scattered && group_rows % side == 0 && group_cols % side == 0;
  }

  bool operator==(const Encoding&) const = default;
};

}  // namespace winnow
