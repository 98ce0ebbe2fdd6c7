#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/numeric.h"
#include "device/cuda/config.h"

// GEMMs of two NVFP4 matrices, as Blackwell's tensor cores do them and cuBLASLt offers them.
namespace winnow::cuda {

// One matrix for each batch, with no gaps between them.
struct Fp4Matrices {
  std::byte* codes = nullptr;  // [batches, rows, cols / 2]
  Fp8* scales = nullptr;       // [batches, Fp4ScaleCount] By Fp4ScaleIndex.
  int rows = 0;                // A multiple of kTileRows.
};

WINNOW_PORTABLE constexpr int64_t Fp4ScaleCount(int rows, int cols) {
  return int64_t{RoundUp(rows, int{kFp4Rows})} * (cols / kFp4Group);
}

// Scales lie in tiles of 128 rows by 4 groups, in which rows that are 32 apart are neighbours.
WINNOW_PORTABLE constexpr int64_t Fp4ScaleIndex(int row, int group, int cols) {
  const int64_t tile = int64_t{row / kFp4Rows} * (cols / kFp4Group / 4) + group / 4;
  return tile * 512 + row % 32 * 16 + row % kFp4Rows / 32 * 4 + group % 4;
}

// out[batch, i, j] = inputs[batch, i] . weights[batch, j]
struct Fp4Gemm {
  Fp4Matrices weights;
  Fp4Matrices inputs;
  int cols = 0;
  int batches = 0;
  Bf16* out = nullptr;
  std::byte* scratch = nullptr;  // kFp4ScratchBytes
  void* stream = nullptr;
};

// Queues a GEMM, or throws Error.
using Fp4Library = std::function<void(const Fp4Gemm&)>;

// It loads cuBLASLt at its first call, since only NVFP4 on Blackwell needs that large library.
Fp4Library CublasLt();

}  // namespace winnow::cuda
