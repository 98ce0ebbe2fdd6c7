#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/numeric.h"
#include "device/cuda/config.h"

// Grouped GEMMs of plain row-major matrices, as a library offers them. That is how Blackwell's own tensor cores are
// reached.
namespace winnow::cuda {

inline constexpr int kFp4ScaleRows = 128;

// NVFP4's scales lie in tiles of 128 rows by 4 groups, in which rows that are 32 apart are neighbours.
WINNOW_PORTABLE constexpr int64_t Fp4ScaleIndex(int row, int group, int cols) {
  const int64_t tile = int64_t{row / kFp4ScaleRows} * (cols / kFp4Group / 4) + group / 4;
  return tile * 512 + row % 32 * 16 + row % kFp4ScaleRows / 32 * 4 + group % 4;
}

// Matrices of one shape, one after another. BF16 has no scales. FP8 weights have floats, as [cols / kFp8StageCols,
// rows], and FP8 inputs have none. NVFP4 has FP8 scales, by Fp4ScaleIndex.
struct LibraryMatrices {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int cols = 0;
  std::byte* first = nullptr;

  WINNOW_PORTABLE size_t CodeBytes() const {
    return RoundUp<size_t>(static_cast<size_t>(rows) * cols * BitsPerWeight(format) / 8, 256);
  }

  WINNOW_PORTABLE size_t Bytes() const {
    const size_t values = static_cast<size_t>(RoundUp(rows, int{kFp4ScaleRows})) * cols;
    if (format == WeightFormat::kFp4) return CodeBytes() + values / kFp4Group;
    return CodeBytes() + (format == WeightFormat::kFp8 ? values / kFp8StageCols * sizeof(float) : 0);
  }

  WINNOW_PORTABLE std::byte* Codes(int matrix) const { return first + matrix * Bytes(); }
  WINNOW_PORTABLE std::byte* Scales(int matrix) const { return Codes(matrix) + CodeBytes(); }
};

// Only the device knows these.
struct LibraryGroup {
  int32_t rows;     // The first so many of its inputs count. It may be 0.
  int32_t weights;  // Which matrix they meet.
};

// out[g, i, j] = inputs[g, i] . weights[groups[g].weights, j]
struct LibraryGemm {
  LibraryMatrices weights;
  LibraryMatrices inputs;
  LibraryGroup* groups = nullptr;
  int count = 0;                 // Of the groups, at most kMaxLibraryGroups.
  Bf16* out = nullptr;           // [count, inputs.rows, weights.rows]
  std::byte* scratch = nullptr;  // kLibraryScratchBytes
  void* stream = nullptr;
  int multiprocessors = 0;
};

// Queues a GEMM, or throws Error.
using GemmLibrary = std::function<void(const LibraryGemm&)>;

// Empty unless this build has one for such a GPU.
GemmLibrary BuiltLibrary(int capability);

// For cutlass/, which has those two.
void LaunchSm100Cutlass(const LibraryGemm& gemm);
void LaunchSm120Cutlass(const LibraryGemm& gemm);
[[noreturn]] void ThrowCutlassError(const char* cause);

}  // namespace winnow::cuda
