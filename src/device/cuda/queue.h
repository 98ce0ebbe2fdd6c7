#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_map>

#include "device/cuda/modules.h"  // Included here to register every file that launches a kernel.
#include "device/cuda/routing.h"

namespace winnow::cuda {

// Throws Error, saying what we were doing.
void Check(cudaError_t status, const char* doing);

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
// Every kernel calls AwaitPredecessor before it lets its successor start. So when a kernel starts, only the one just
// before it can be unfinished: until it has waited, it may read whatever that one does not write.
class Queue {
 public:
  explicit Queue(const Gpu& gpu);

  const Gpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return stream_.get(); }
  int64_t launches() const { return launches_; }

  template <typename Params>
  void Launch(void (*kernel)(Params), const Grid& grid, Params params) {
    Launch(reinterpret_cast<const void*>(kernel), grid, &params);
  }

  // The next kernel starts only when all before it have finished.
  void Fence() { fenced_ = true; }

 private:
  void Launch(const void* kernel, const Grid& grid, void* params);
  bool Load(const void* kernel);

  Gpu gpu_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::unordered_map<const void*, bool> may_start_early_;  // By kernel.
  int64_t launches_ = 0;
  bool fenced_ = true;
};

}  // namespace winnow::cuda
