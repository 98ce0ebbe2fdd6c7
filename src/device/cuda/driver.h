#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace winnow::cuda {

// Calls the driver through the runtime, so that the program also starts where there is no driver to link with. Returns
// whether it succeeded, which it never does before CUDA 12.5.
template <typename Function, typename... Args>
bool CallDriver([[maybe_unused]] const char* name, [[maybe_unused]] Args... args) {
#if CUDART_VERSION >= 12050
  void* function = nullptr;
  return cudaGetDriverEntryPointByVersion(name, &function, 12040, cudaEnableDefault) == cudaSuccess &&
         function != nullptr && reinterpret_cast<Function*>(function)(args...) == CUDA_SUCCESS;
#else
  return false;
#endif
}

}  // namespace winnow::cuda
