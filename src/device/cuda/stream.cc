#include "device/cuda/stream.h"

#include <cxxabi.h>

#include <atomic>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace winnow::cuda {
namespace {

void LogFirstLaunch([[maybe_unused]] const void* kernel) {
#if CUDART_VERSION >= 12030
  const char* symbol = nullptr;
  if (cudaFuncGetName(&symbol, kernel) != cudaSuccess) {
    cudaGetLastError();  // An older driver cannot tell.
    return;
  }
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  LogDebug("First launch of {}", name ? name.get() : symbol);
#endif
}

}  // namespace

void Check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, if it is of a kind that can be cleared.
  throw Error("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

Stream::Stream(const Gpu& gpu, Timeout wait_timeout) : gpu_(gpu), wait_timeout_(wait_timeout) {
  Check(cudaGetDevice(&index_), "asking for the GPU");
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  handle_.reset(stream);
  early_start_.val.programmaticStreamSerializationAllowed = 1;
}

void Stream::RequireSound() const {
  if (host_timeout_ == nullptr || std::atomic_ref(*host_timeout_) == 0) return;
  throw Error("the GPU has given up waiting for the CPU to compute offloaded experts: see --stall-timeout");
}

cudaLaunchConfig_t Stream::Configure(const void* kernel, const Grid& grid) {
  auto known = may_start_early_.find(kernel);
  if (known == may_start_early_.end()) known = may_start_early_.emplace(kernel, Load(kernel)).first;

  const bool fenced = std::exchange(fenced_, false);
  return {.gridDim = grid.blocks,
          .blockDim = dim3(grid.threads),
          .dynamicSmemBytes = grid.shared_bytes,
          .stream = handle(),
          .attrs = &early_start_,
          .numAttrs = known->second && !fenced ? 1U : 0U};
}

bool Stream::Load(const void* kernel) {
  cudaFuncAttributes attributes{};
  Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const auto dynamic_bytes = static_cast<int>(gpu_.shared_bytes - attributes.sharedSizeBytes);
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), "loading a kernel");
  // Kernels share a multiprocessor only if they divide its cache in the same way.
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
  LogFirstLaunch(kernel);
  // Code that was compiled for an older GPU has no waits in it.
  return gpu_.HasDependentLaunch() && attributes.ptxVersion >= 90;
}

}  // namespace winnow::cuda
