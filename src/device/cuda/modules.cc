#include "device/cuda/modules.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/log.h"
#include "device/cuda/driver.h"

namespace winnow::cuda {
namespace {

std::vector<const void*>& Markers() {
  static std::vector<const void*> markers;
  return markers;
}

#if CUDART_VERSION >= 12050

// Every thread's stack grows at the first launch of a kernel that needs more, unless that is done beforehand.
bool LoadKernel(CUfunction kernel) {
  int local_bytes = 0;
  size_t stack_bytes = 0;
  return CallDriver<decltype(cuFuncLoad)>("cuFuncLoad", kernel) &&
         CallDriver<decltype(cuFuncGetAttribute)>("cuFuncGetAttribute", &local_bytes,
                                                  CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, kernel) &&
         cudaDeviceGetLimit(&stack_bytes, cudaLimitStackSize) == cudaSuccess &&
         (std::cmp_less_equal(local_bytes, stack_bytes) ||
          cudaDeviceSetLimit(cudaLimitStackSize, local_bytes) == cudaSuccess);
}

bool LoadModule(const void* marker) {
  cudaFunction_t known = nullptr;
  CUmodule module = nullptr;
  unsigned count = 0;
  if (cudaGetFuncBySymbol(&known, marker) != cudaSuccess ||
      !CallDriver<decltype(cuFuncGetModule)>("cuFuncGetModule", &module, known) ||
      !CallDriver<decltype(cuModuleGetFunctionCount)>("cuModuleGetFunctionCount", &count, module)) {
    return false;
  }
  std::vector<CUfunction> kernels(count);
  return CallDriver<decltype(cuModuleEnumerateFunctions)>("cuModuleEnumerateFunctions", kernels.data(), count,
                                                          module) &&
         std::ranges::all_of(kernels, LoadKernel);
}

#else

bool LoadModule(const void* /*marker*/) { return false; }

#endif

}  // namespace

bool RegisterModule(void (*kernel)()) {
  Markers().push_back(reinterpret_cast<const void*>(kernel));
  return true;
}

void LoadModules() {
  if (std::ranges::all_of(Markers(), LoadModule)) return;
  cudaGetLastError();  // Clears it.
  LogWarning(
      "This CUDA loads kernels at their first use, so memory use may grow after start-up. "
      "CUDA_MODULE_LOADING=EAGER prevents that");
}

}  // namespace winnow::cuda
