#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>

#include "device/cuda/dispatch.h"

namespace winnow::cuda {

// Throws Error, saying what we were doing.
void Check(cudaError_t status, const char* doing);

inline void SelectGpu(int index) { Check(cudaSetDevice(index), "selecting the GPU"); }

template <auto kDestroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};

// Owns a stream, an event or a graph.
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

struct Grid {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
};

// A stream of kernels. From Hopper on, each starts while the one before it still runs, so that it can fetch weights.
// Most call AwaitPredecessor before they let their successor start. Then only that one kernel can be unfinished, and
// until the successor has waited, it may read whatever that one does not write. A few short kernels call
// ReleaseSuccessor first, and say why their successor can do without this. Residual streams can be read early because
// each sublayer, which does not write them, has some kernel that waits before it releases.
class Stream {
 public:
  using Timeout = std::optional<std::chrono::duration<double>>;

  // On the calling thread's current GPU.
  Stream(const Gpu& gpu, Timeout wait_timeout);

  // Makes its GPU the current one. A thread that used CUDA without that would make a context on GPU 0.
  void Select() const { SelectGpu(index_); }
  int index() const { return index_; }
  const Gpu& gpu() const { return gpu_; }
  cudaStream_t handle() const { return handle_.get(); }
  Timeout wait_timeout() const { return wait_timeout_; }
  int64_t launches() const { return launches_; }

  template <typename Params>
  void Launch(void (*kernel)(Params), const Grid& grid, const Params& params) {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
    const cudaLaunchConfig_t config = Configure(reinterpret_cast<const void*>(kernel), grid);
    Check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
    ++launches_;
  }

  // A flag in pinned memory, or null, which is set once kernels no longer wait for the CPU. From then on,
  // RequireSound throws Error.
  void WatchHostTimeout(uint32_t* flag) { host_timeout_ = flag; }
  void RequireSound() const;

  // The next kernel starts only when all before it have finished.
  void Fence() { fenced_ = true; }

 private:
  cudaLaunchConfig_t Configure(const void* kernel, const Grid& grid);
  bool Load(const void* kernel);

  int index_ = 0;
  Gpu gpu_;
  Timeout wait_timeout_;
  Owned<cudaStream_t, cudaStreamDestroy> handle_;
  std::unordered_map<const void*, bool> may_start_early_;  // By kernel.
  cudaLaunchAttribute early_start_{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  int64_t launches_ = 0;
  bool fenced_ = true;
  uint32_t* host_timeout_ = nullptr;
};

}  // namespace winnow::cuda
