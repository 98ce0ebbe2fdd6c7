#pragma once

#include "device/cuda/kernels/common/ptx_sm90.cuh"

// What kernels need whose warps have different parts to play: some fill a ring in shared memory, and others empty it.
namespace winnow::cuda {

#if WINNOW_HOPPER

template <int kSlots>
struct PipelineBarriers {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  // With the arrivals that each takes.
  __device__ void Init(int fillers, int emptiers) {
    if (threadIdx.x >= kSlots) return;
    filled[threadIdx.x].Init(fillers);
    emptied[threadIdx.x].Init(emptiers);
  }
};

struct PipelineState {
  int slot = 0;
  int phase = 0;

  __device__ void Advance(int slots) {
    if (++slot < slots) return;
    slot = 0;
    phase ^= 1;
  }
};

// Keeps a value in an ordinary register. The compiler would form it anew in each turn of a loop, and slowly.
__device__ inline int InRegister(int value) { return __shfl_sync(kAllLanes, value, Lane()); }

#endif

}  // namespace winnow::cuda
