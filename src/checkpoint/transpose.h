#pragma once

#include <cstddef>

// The rearrangements that GPTQ and AWQ need. Arrays are row-major and at any alignment, and outputs are dense.
namespace winnow {

struct Window {
  const std::byte* data;
  int rows;
  int cols;
  int stride;  // In elements.
};

// [rows, cols] to [cols, rows], for elements of 2 or 4 bytes.
void Transpose(const Window& in, int element_bytes, std::byte* out);

// The same for AWQ's 4-bit codes, which it shuffles within each word. All three sizes are multiples of 8.
void TransposeAwq(const Window& in, std::byte* out);

// Of eight outputs that share an AWQ word, the nibble that holds each.
inline constexpr int kAwqNibble[8] = {0, 4, 1, 5, 2, 6, 3, 7};

}  // namespace winnow
