#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/numeric.h"

namespace winnow::cuda {

// An NCCL communicator for each of some distinct GPUs. The library is opened at run time, and needs no header.
class Nccl {
 public:
  // Throws Error if the library is missing, or fails.
  explicit Nccl(std::span<const int> gpus);
  ~Nccl() { Abort(); }  // It waits until the graphs that hold its sums are gone.

  // In place. Each rank calls it from a thread of its own.
  void Sum(int rank, Bf16* values, size_t count, cudaStream_t stream);
  // Ends the kernels that are waiting. Later sums do nothing. It returns at once.
  void Abort();

 private:
  struct Rank {
    std::mutex mutex;
    void* communicator = nullptr;
  };

  std::vector<Rank> ranks_;
  std::once_flag aborted_;
  std::vector<std::jthread> aborts_;  // One rank's may wait for another's.
};

}  // namespace winnow::cuda
