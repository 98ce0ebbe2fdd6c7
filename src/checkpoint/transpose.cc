#include "checkpoint/transpose.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "checkpoint/safetensors.h"

namespace winnow {
namespace {

// Rows lie a power of two apart, so a column's elements would evict each other from the cache. Each tile therefore
// passes through a small buffer, and both matrices are touched only in runs of whole cache lines.
constexpr int kTile = 64;

// `read(row, col, count, out)` gives a run of one of the input's rows.
template <typename T>
void TransposeTiles(int rows, int cols, std::byte* out, const auto& read) {
  T tile[kTile][kTile]{};
  for (int col = 0; col < cols; col += kTile) {
    const int width = std::min(kTile, cols - col);
    for (int row = 0; row < rows; row += kTile) {
      const int height = std::min(kTile, rows - row);
      for (int i = 0; i < height; ++i) read(row + i, col, width, tile[i]);
      for (int j = 0; j < width; ++j) {
        T run[kTile];
        for (int i = 0; i < kTile; ++i) run[i] = tile[i][j];
        std::memcpy(out + (static_cast<size_t>(col + j) * rows + row) * sizeof(T), run, height * sizeof(T));
      }
    }
  }
}

template <typename T>
void TransposeAs(const std::byte* in, int rows, int cols, std::byte* out) {
  TransposeTiles<T>(rows, cols, out, [&](int row, int col, int count, T* run) {
    std::memcpy(run, in + (static_cast<size_t>(row) * cols + col) * sizeof(T), count * sizeof(T));
  });
}

// Exchanges the off-diagonal blocks of kSide nibbles, a step in transposing the 8 x 8 nibbles of each column of
// `words`.
template <int kSide, uint32_t kMask, int kWords>
void SwapBlocks(uint32_t (&words)[8][kWords]) {
  for (int i = 0; i < 8; ++i) {
    if ((i & kSide) != 0) continue;
    for (int j = 0; j < kWords; ++j) {
      const uint32_t difference = ((words[i][j] >> 4 * kSide) ^ words[i + kSide][j]) & kMask;
      words[i][j] ^= difference << 4 * kSide;
      words[i + kSide][j] ^= difference;
    }
  }
}

}  // namespace

void Transpose(const std::byte* in, int rows, int cols, int element_bytes, std::byte* out) {
  if (element_bytes == 2) return TransposeAs<uint16_t>(in, rows, cols, out);
  TransposeAs<uint32_t>(in, rows, cols, out);
}

// Eight inputs' words become eight outputs' words, which is GPTQ's layout, as each run is read.
void TransposeAwq(const std::byte* in, int inputs, int outputs, std::byte* out) {
  constexpr int kWords = kTile / 8;
  const size_t stride = outputs / 8;
  TransposeTiles<uint32_t>(inputs / 8, outputs, out, [&](int row, int col, int count, uint32_t* run) {
    uint32_t words[8][kWords]{};
    for (int i = 0; i < 8; ++i) {
      for (int j = 0; j < count / 8; ++j)
        words[i][j] = LoadUnaligned<uint32_t>(in, (8 * row + i) * stride + col / 8 + j);
    }
    SwapBlocks<4, 0x0000FFFF>(words);
    SwapBlocks<2, 0x00FF00FF>(words);
    SwapBlocks<1, 0x0F0F0F0F>(words);
    for (int j = 0; j < kWords; ++j) {
      for (int i = 0; i < 8; ++i) run[8 * j + i] = words[kAwqNibble[i]][j];
    }
  });
}

}  // namespace winnow
