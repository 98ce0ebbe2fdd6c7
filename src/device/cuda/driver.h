#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>

namespace winnow::cuda {

// Calls the driver through the runtime, so that the program also starts where there is no driver to link with. Returns
// whether it succeeded. An older driver may lack the function.
template <typename Function, typename... Args>
bool CallDriver(const char* name, Args... args) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  int version = 0;
  cudaDriverGetVersion(&version);
  const cudaError_t found =
      cudaGetDriverEntryPointByVersion(name, &function, std::min(version, 12040), cudaEnableDefault);
#else
  const cudaError_t found = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return found == cudaSuccess && function != nullptr && reinterpret_cast<Function*>(function)(args...) == CUDA_SUCCESS;
}

}  // namespace winnow::cuda
