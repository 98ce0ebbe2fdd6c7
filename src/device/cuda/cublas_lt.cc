#include <cuda_runtime.h>

#include "base/error.h"
#include "device/cuda/fp4_library.h"

#if CUDART_VERSION >= 12080 && __has_include(<cublasLt.h>)

#include <cublasLt.h>
#include <dlfcn.h>

#include <memory>

namespace winnow::cuda {
namespace {

void* FindSymbol(const char* name) {
  static const std::string kFile = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  static void* const kLibrary = dlopen(kFile.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* const symbol = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  if (symbol == nullptr) throw Error("cannot load {} from {}", name, kFile);
  return symbol;
}

void CheckStatus(cublasStatus_t status, const char* function) {
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) throw Error("cuBLASLt has no FP4 GEMM of this shape on this GPU");
  if (status != CUBLAS_STATUS_SUCCESS) throw Error("{} failed with status {}", function, static_cast<int>(status));
}

#define WINNOW_CUBLAS(function) reinterpret_cast<decltype(&(function))>(FindSymbol(#function))
#define WINNOW_CALL(function, ...) CheckStatus(WINNOW_CUBLAS(function)(__VA_ARGS__), #function)

template <typename Handle>
using Shared = std::shared_ptr<std::remove_pointer_t<Handle>>;

// cuBLASLt's matrices are column-major, so it sees each of our lines as a column.
Shared<cublasLtMatrixLayout_t> Layout(cudaDataType type, int lines, int width, int32_t batches) {
  cublasLtMatrixLayout_t layout = nullptr;
  WINNOW_CALL(cublasLtMatrixLayoutCreate, &layout, type, width, lines, width);
  Shared<cublasLtMatrixLayout_t> owned(layout, WINNOW_CUBLAS(cublasLtMatrixLayoutDestroy));
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    WINNOW_CALL(cublasLtMatrixLayoutSetAttribute, layout, attribute, &value, sizeof value);
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{lines} * width);
  return owned;
}

void Multiply(cublasLtHandle_t handle, const Fp4Gemm& gemm) {
  cublasLtMatmulDesc_t description = nullptr;
  WINNOW_CALL(cublasLtMatmulDescCreate, &description, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const Shared<cublasLtMatmulDesc_t> owned(description, WINNOW_CUBLAS(cublasLtMatmulDescDestroy));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    WINNOW_CALL(cublasLtMatmulDescSetAttribute, description, attribute, static_cast<void*>(&value), sizeof value);
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, static_cast<void*>(gemm.weights.scales));
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, static_cast<void*>(gemm.inputs.scales));

  const auto weights = Layout(CUDA_R_4F_E2M1, gemm.weights.rows, gemm.cols, gemm.batches);
  const auto inputs = Layout(CUDA_R_4F_E2M1, gemm.inputs.rows, gemm.cols, gemm.batches);
  const auto out = Layout(CUDA_R_16BF, gemm.inputs.rows, gemm.weights.rows, gemm.batches);
  const float one = 1;
  const float zero = 0;
  WINNOW_CALL(cublasLtMatmul, handle, description, &one, gemm.weights.codes, weights.get(), gemm.inputs.codes,
              inputs.get(), &zero, gemm.out, out.get(), gemm.out, out.get(), /*algo=*/nullptr, gemm.scratch,
              kFp4ScratchBytes, static_cast<cudaStream_t>(gemm.stream));
}

}  // namespace

Fp4Library CublasLt() {
  return [handle = Shared<cublasLtHandle_t>()](const Fp4Gemm& gemm) mutable {
    if (handle == nullptr) {
      cublasLtHandle_t opened = nullptr;
      WINNOW_CALL(cublasLtCreate, &opened);
      handle.reset(opened, WINNOW_CUBLAS(cublasLtDestroy));
    }
    Multiply(handle.get(), gemm);
  };
}

}  // namespace winnow::cuda

#else

winnow::cuda::Fp4Library winnow::cuda::CublasLt() {
  return [](const Fp4Gemm&) { throw Error("this build lacks cuBLASLt's FP4, which came with CUDA 12.8"); };
}

#endif
