#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/scheme.h"
#include "device/harness.h"

namespace winnow::test {

using Doubles = std::vector<double>;

inline constexpr int kWholeRow = 1 << 20;

// The encodings of published checkpoints...
inline constexpr Encoding kBf16{};
inline constexpr Encoding kF16{WeightFormat::kF16};
inline constexpr Encoding kFp8 = kOfficialFp8.encoding;
inline constexpr Encoding kFp8ByRow{WeightFormat::kFp8, ScaleType::kBf16, 1, kWholeRow};
inline constexpr Encoding kInt8{WeightFormat::kInt8, ScaleType::kBf16, 1, 128};
inline constexpr Encoding kInt8ByRow{WeightFormat::kInt8, ScaleType::kBf16, 1, kWholeRow};
inline constexpr Encoding kInt4{WeightFormat::kInt4, ScaleType::kBf16, 1, 128};
inline constexpr Encoding kInt4By32{WeightFormat::kInt4, ScaleType::kBf16, 1, 32, /*zero_points=*/true};
inline constexpr Encoding kAwq{WeightFormat::kInt4, ScaleType::kF16, 1, 64, /*zero_points=*/true};
inline constexpr Encoding kActOrder{WeightFormat::kInt4,  ScaleType::kF16,   1, 32,
                                    /*zero_points=*/true, /*scattered=*/true};

// ...and some that are only possible.
inline constexpr Encoding kEncodings[] = {
    kBf16,
    kF16,
    kFp8,
    kNvfp4,
    kMxfp4,
    kInt8,
    kInt8ByRow,
    kInt4,
    kInt4By32,
    kAwq,
    kActOrder,
    {WeightFormat::kInt4, ScaleType::kF16, 1, 32},
    {WeightFormat::kInt4, ScaleType::kF32, 1, 96},
    {WeightFormat::kInt8, ScaleType::kF16, 1, 64, /*zero_points=*/true},
    {WeightFormat::kInt8, ScaleType::kF32, 1, 4, /*zero_points=*/true},
    {WeightFormat::kFp8, ScaleType::kBf16, 64, 256},
    {WeightFormat::kFp8, ScaleType::kF32, 32, 32},
    kFp8ByRow,
};

std::string Describe(const Encoding& encoding);

// Of a quantised format, before it is scaled.
float CodeValue(WeightFormat format, uint32_t code, int zero_point);

// Random weights of deviation about cols^-0.5, defined by a formula so that no copy need be kept.
struct TestMatrix {
  enum class Source : uint8_t {
    kWindows,  // WriteMatrix from unaligned windows. Each group has its own scale, and blocks of 128 are straddled.
    kRandomize,
  };

  MatrixShape shape;
  uint64_t key = 0;
  Source source = Source::kWindows;

  // [rows, cols] A gated matrix has its gate rows first.
  Floats Values(int index) const;

  // `to` has Device::MatrixBytes.
  void Load(Device& device, std::byte* to) const;
  // From windows, to a matrix that may be offloaded.
  void Write(Device& device, const Matrix& to) const;
};

class LoadedMatrix {
 public:
  LoadedMatrix(Device& device, const TestMatrix& matrix)
      : memory_(device, device.MatrixBytes(matrix.shape), "a matrix"), shape_(matrix.shape) {
    matrix.Load(device, memory_.data());
  }

  Matrix view() const { return {shape_, memory_.data()}; }

 private:
  GuardedMemory memory_;
  MatrixShape shape_;
};

// weights x, for row-major weights.
Doubles Product(const Floats& weights, const Doubles& x);

}  // namespace winnow::test
