#pragma once

#include <vector>

#include "device/cuda/kernels/gemm/gemm.h"
#include "device/cuda/workspace.h"
#include "device/ffn_ops.h"

// Describes the GEMMs of an operation, and launches them.
namespace winnow::cuda {

inline GemmInput From(const Normed& x) { return {.x = x, .row_stride = x.width}; }

inline GemmInput From(const Bf16* values, int row_stride, int batch_stride = 0) {
  return {.x = {.values = const_cast<Bf16*>(values)}, .row_stride = row_stride, .batch_stride = batch_stride};
}

inline GemmOutput To(float* values, int row_stride, int batch_stride = 0) {
  return {.epilogue = Epilogue::kFloat, .values = values, .row_stride = row_stride, .batch_stride = batch_stride};
}

inline GemmOutput To(Bf16* values, int row_stride, int batch_stride = 0) {
  return {.epilogue = Epilogue::kBf16, .values = values, .row_stride = row_stride, .batch_stride = batch_stride};
}

inline GemmOutput To(const Hidden& hidden, const float* norm, bool add) {
  return {.epilogue = Epilogue::kHidden, .hidden = hidden, .norm = norm, .add = add};
}

// Without split-K, as kernels that give a whole tile to one warp need.
Gemm Unsplit(const Matrix& matrix, int rows, const GemmInput& input, const GemmOutput& output);
Gemm Linear(const Matrix& matrix, int rows, const GemmInput& input, const GemmOutput& output);
// The first half of an MLP.
Gemm GateUp(const MlpWeights& mlp, int rows, const Normed& x, Bf16* out, int row_stride);
// A batched GEMM, with a matrix for each head.
Gemm PerHead(const Matrix& matrices, int rows, const GemmInput& input, const GemmOutput& output);

// The kernel for GEMMs of the same rows.
GemmKernel Choose(const Gpu& gpu, const Workspace& space, const std::vector<Gemm>& gemms);

// Whether the GPU's library is to take a GEMM of so many rows in all, over so many matrices.
bool SuitsLibrary(const Gpu& gpu, const Workspace& space, const Gemm& gemm, int rows, int matrices);

// Those that suit the library go there, and the rest together to `kernel`.
void Launch(Stream& stream, const Workspace& space, const GemmKernel& kernel, std::vector<Gemm> gemms);
void Launch(Stream& stream, const Workspace& space, const std::vector<Gemm>& gemms);

}  // namespace winnow::cuda
