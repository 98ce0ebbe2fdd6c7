#pragma once

#include <vector>

#include "device/cuda/kernels/gemm/gemm.h"
#include "device/cuda/workspace.h"

// Describes the GEMMs of an operation, and launches them.
namespace winnow::cuda {

inline ProductInput From(const Normed& x) { return {.x = x, .row_stride = x.width}; }

inline ProductInput From(const Bf16* values, int row_stride, int batch_stride = 0) {
  return {.x = {.values = const_cast<Bf16*>(values)}, .row_stride = row_stride, .batch_stride = batch_stride};
}

inline ProductOutput To(float* values, int row_stride, int batch_stride = 0) {
  return {Epilogue::kFloat, values, row_stride, batch_stride};
}

inline ProductOutput To(Bf16* values, int row_stride, int batch_stride = 0) {
  return {Epilogue::kBf16, values, row_stride, batch_stride};
}

inline ProductOutput To(const Hidden& hidden, const float* norm, bool add) {
  return {.epilogue = Epilogue::kHidden, .hidden = hidden, .norm = norm, .add = add};
}

inline ProductOutput ToGated(Bf16* values, int row_stride) { return {Epilogue::kGated, values, row_stride}; }

// Without split-K, as kernels that give a whole tile to one warp need.
Product Unsplit(const Matrix& matrix, int rows, const ProductInput& input, const ProductOutput& output);
Product Linear(const Matrix& matrix, int rows, const ProductInput& input, const ProductOutput& output);
// A batched GEMM, with a matrix for each head.
Product PerHead(const Matrix& matrices, int rows, const ProductInput& input, const ProductOutput& output);

// The kernel for GEMMs of the same rows.
ProductKernel Choose(const Gpu& gpu, const Workspace& space, const std::vector<Product>& products);

// Those that suit FP4 tensor cores go there, if there are any, and the rest together to `kernel`.
void Launch(Queue& queue, const Workspace& space, const ProductKernel& kernel, std::vector<Product> products);
void Launch(Queue& queue, const Workspace& space, const std::vector<Product>& products);

}  // namespace winnow::cuda
