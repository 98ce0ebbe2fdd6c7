#pragma once

#include <cstddef>

// The rearrangements that GPTQ and AWQ need. Inputs and outputs are row-major, dense and at any alignment.
namespace winnow {

// [rows, cols] to [cols, rows], for elements of 2 or 4 bytes.
void Transpose(const std::byte* in, int rows, int cols, int element_bytes, std::byte* out);

// AWQ's words of 4-bit codes, [inputs, outputs / 8], to codes in order, [outputs, inputs]. Both are multiples of 8.
void TransposeAwq(const std::byte* in, int inputs, int outputs, std::byte* out);

// Of eight outputs that share an AWQ word, the nibble that holds each.
inline constexpr int kAwqNibble[8] = {0, 4, 1, 5, 2, 6, 3, 7};

}  // namespace winnow
