#pragma once

#include <cstdint>
#include <vector>

#include "device/harness.h"

namespace winnow::test {

using Doubles = std::vector<double>;

// Random weights of deviation about cols^-0.5, defined by a formula so that no copy need be kept.
struct TestMatrix {
  enum class Source : uint8_t {
    kWindows,            // WriteMatrix from unaligned windows that straddle blocks of 128, each with its own scale.
    kTransposedWindows,  // The same with Placement::kTransposed.
    kRandomize,
  };

  MatrixShape shape;
  uint64_t key = 0;
  Source source = Source::kWindows;

  // [rows, cols] A gated matrix has its gate rows first.
  Floats Values(int index) const;

  // `to` has Device::MatrixBytes.
  void Load(Device& device, std::byte* to) const;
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
