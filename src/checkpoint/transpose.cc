#include "checkpoint/transpose.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace winnow {
namespace {

// Four words, in the compiler's own vectors. Memory bounds these loops, so wider ones would gain little.
using Lanes = uint32_t __attribute__((vector_size(16)));
using Square = std::array<Lanes, 4>;

// A strip of rows is read from left to right, and fills whole cache lines of
// the output at each step.
constexpr int kStrip = 64;

// The first `count` words there, and zeros.
Lanes Load(const std::byte* in, size_t word, int count) {
  Lanes lanes{};
  count >= 4 ? std::memcpy(&lanes, in + 4 * word, sizeof(Lanes)) : std::memcpy(&lanes, in + 4 * word, 4 * count);
  return lanes;
}

void Store(Lanes lanes, std::byte* out, size_t word, int count) {
  count >= 4 ? std::memcpy(out + 4 * word, &lanes, sizeof(Lanes)) : std::memcpy(out + 4 * word, &lanes, 4 * count);
}

Square Transposed(const Square& rows) {
  const Lanes a = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Lanes b = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Lanes c = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Lanes d = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  return {__builtin_shufflevector(a, b, 0, 1, 4, 5), __builtin_shufflevector(a, b, 2, 3, 6, 7),
          __builtin_shufflevector(c, d, 0, 1, 4, 5), __builtin_shufflevector(c, d, 2, 3, 6, 7)};
}

// Transposes the 8 x 8 nibbles in each lane, by exchanging ever smaller off-diagonal blocks.
template <int kSide = 4>
void TransposeNibbles(std::array<Lanes, 8>& words) {
  constexpr uint32_t kMask = kSide == 4 ? 0x0000FFFF : kSide == 2 ? 0x00FF00FF : 0x0F0F0F0F;
  for (int i = 0; i < 8; ++i) {
    if ((i & kSide) != 0) continue;
    const Lanes difference = ((words[i] >> 4 * kSide) ^ words[i + kSide]) & kMask;
    words[i] ^= difference << 4 * kSide;
    words[i + kSide] ^= difference;
  }
  if constexpr (kSide > 1) TransposeNibbles<kSide / 2>(words);
}

// Each of the input's columns becomes kFan rows of the output. `read(row, col)` gives their words for four columns.
template <int kFan>
void TransposeWords(int rows, int cols, std::byte* out, const auto& read) {
  for (int strip = 0; strip < rows; strip += kStrip) {
    const int height = std::min(kStrip, rows - strip);
    for (int col = 0; col < cols; col += 4) {
      std::array<Lanes, kFan> words[kStrip];
      for (int i = 0; i < kStrip; ++i) words[i] = read(strip + std::min(i, height - 1), col);
      for (int part = 0; part < kFan; ++part) {
        for (int i = 0; i < height; i += 4) {
          const Square square =
              Transposed({words[i][part], words[i + 1][part], words[i + 2][part], words[i + 3][part]});
          for (int j = 0; j < 4 && col + j < cols; ++j) {
            Store(square[j], out, (static_cast<size_t>(col + j) * kFan + part) * rows + strip + i, height - i);
          }
        }
      }
    }
  }
}

}  // namespace

void Transpose(const Window& in, int element_bytes, std::byte* out) {
  if (element_bytes == 4) {
    return TransposeWords<1>(in.rows, in.cols, out, [in](size_t row, int col) {
      return std::array{Load(in.data, row * in.stride + col, in.cols - col)};
    });
  }
  for (size_t col = 0; col < static_cast<size_t>(in.cols); ++col) {  // Only scales, which are few.
    for (size_t row = 0; row < static_cast<size_t>(in.rows); ++row) {
      std::memcpy(out + 2 * (col * in.rows + row), in.data + 2 * (row * in.stride + col), 2);
    }
  }
}

void TransposeAwq(const Window& in, std::byte* out) {
  const int cols = in.cols / 8;
  TransposeWords<8>(in.rows / 8, cols, out, [=](size_t row, int col) {
    std::array<Lanes, 8> words;
    for (int i = 0; i < 8; ++i) words[i] = Load(in.data, (8 * row + i) * (in.stride / 8) + col, cols - col);
    TransposeNibbles(words);
    std::array<Lanes, 8> in_order;
    for (int i = 0; i < 8; ++i) in_order[i] = words[kAwqNibble[i]];
    return in_order;
  });
}

}  // namespace winnow
