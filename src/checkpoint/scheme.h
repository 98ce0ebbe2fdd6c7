#pragma once

#include <cstdint>

#include "checkpoint/encoding.h"

namespace winnow {

// How a matrix's tensors are named and arranged on disk. layout.cc describes each.
enum class Packing : uint8_t {
  kPlain,
  kBlockFp8,
  kModelOptFp4,
  kCompressedFp4,
  kCompressedMxfp4,
  kQuarkMxfp4,
  kCompressedFp8,  // ModelOpt and Quark write it too.
  kCompressedInt,
  kCompressedSignedInt8,
  kGptq,
  kAwq,
  kW4Afp8,
};

// How one matrix is stored: all that it takes to list its tensors and to read them.
struct Scheme {
  // As a side of a group in a config, which does not know the matrix: all of its rows, or all of its columns.
  static constexpr int kWhole = 0;

  Packing packing = Packing::kPlain;
  Encoding encoding;
  bool zero_points_less_one = false;  // Classic GPTQ stores z - 1.
  bool input_scale = false;           // For static activation quantisation. It is never applied.
  bool quantized_inputs = false;      // The config declares that they may be rounded to its format, FP8 or NVFP4.

  bool operator==(const Scheme&) const = default;
};

inline constexpr Scheme kOfficialFp8{.packing = Packing::kBlockFp8,
                                     .encoding = {.format = WeightFormat::kFp8, .group_rows = 128, .group_cols = 128}};

inline constexpr Encoding kNvfp4{.format = WeightFormat::kFp4, .scale_type = ScaleType::kFp8, .group_cols = 16};
inline constexpr Encoding kMxfp4{.format = WeightFormat::kFp4, .scale_type = ScaleType::kE8m0, .group_cols = 32};

}  // namespace winnow
