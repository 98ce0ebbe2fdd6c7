#pragma once

#include <cstdint>

#include "base/numeric.h"
#include "checkpoint/encoding.h"

namespace winnow {

// Dummy FP8 codes have this deviation, which keeps RandomNormal's bound of 3.5 within their range.
inline constexpr float kDummyFp8Deviation = 128;

// How both devices make a weight out of a RandomNormal. All groups have one scale, and the default zero point.
struct DummyWeights {
  Encoding encoding;
  float deviation = 0;

  // An MX scale is a power of two, which leaves the codes a deviation from 1 to 2.
  WINNOW_PORTABLE E8m0 Exponent() const { return {static_cast<uint8_t>(std::bit_cast<uint32_t>(deviation) >> 23)}; }

  WINNOW_PORTABLE float CodeDeviation() const {
    if (!encoding.IsQuantized()) return deviation;
    if (encoding.scale_type == ScaleType::kE8m0) return deviation / ToFloat(Exponent());
    return encoding.format == WeightFormat::kFp8 ? kDummyFp8Deviation : encoding.format == WeightFormat::kInt8 ? 32 : 2;
  }

  WINNOW_PORTABLE uint32_t Code(float normal) const {
    const float value = normal * CodeDeviation();
    if (encoding.format == WeightFormat::kBf16) return ToBf16(value).bits;
    if (encoding.format == WeightFormat::kF16) return ToF16(value).bits;
    if (encoding.format == WeightFormat::kFp8) return ToFp8(value).bits;
    const auto whole = static_cast<int>(value + (value < 0 ? -0.5F : 0.5F));  // From -7 to 7 for 4 bits.
    if (encoding.format != WeightFormat::kFp4) return whole + encoding.DefaultZeroPoint();
    constexpr uint32_t kNearestFp4 = 0x77665420;  // Nibble i is the code nearest to i.
    return (kNearestFp4 >> 4 * (whole < 0 ? -whole : whole) & 7) | (whole < 0 ? 8 : 0);
  }

  WINNOW_PORTABLE uint32_t ScaleBits() const {
    const float scale = deviation / CodeDeviation();
    if (encoding.scale_type == ScaleType::kF32) return std::bit_cast<uint32_t>(scale);
    if (encoding.scale_type == ScaleType::kFp8) return ToFp8(1).bits;
    if (encoding.scale_type == ScaleType::kE8m0) return Exponent().bits;
    return encoding.scale_type == ScaleType::kBf16 ? ToBf16(scale).bits : ToF16(scale).bits;
  }

  WINNOW_PORTABLE float Factor() const {
    return encoding.scale_type == ScaleType::kFp8 ? deviation / CodeDeviation() : 1;
  }
};

}  // namespace winnow
