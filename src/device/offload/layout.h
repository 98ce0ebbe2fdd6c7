#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/offload.h"
#include "device/offload/mailbox.h"

// The memory that offloading takes beside the experts themselves. It needs no GPU or CUDA toolkit.
namespace winnow::offload {

inline constexpr int kMaxGemmBlocks = 768;

// A large pass streams batches of experts through a ring, which keeps the bus busy during attention.
inline constexpr int kRingBatches = 4;
int BatchExperts(const ExpertShapes& layer);
// Of so many experts, once a batch has been repacked for the tensor cores.
MatrixShape Repacked(MatrixShape shape, int experts);

// What a GPU's kernels pass on to one another. It starts as zeros.
struct Counters {
  uint32_t request = 0;  // The number of the last one.
  uint32_t answers = 0;  // How many of them the CPU has finished.
  uint32_t finished_blocks = 0;
  uint32_t claimed_panels = 0;
  uint32_t gave_up = 0;
};

struct CacheSlots {
  std::byte* data = nullptr;  // [count, SlicedMatrix::SliceBytes]
  int count = 0;
};

// With a null `memory`, only the sizes mean anything.
struct GpuLayout {
  GpuLayout(const OffloadSetup& setup, std::byte* memory);

  Counters* counters = nullptr;
  WorkList* work = nullptr;
  Operands operands;
  std::byte* staging = nullptr;  // A repacked batch, or for each block of a GEMM a fetched panel that has no slot.
  size_t staging_bytes = 0;
  std::array<std::byte*, kRingBatches> ring{};
  size_t workspace_bytes = 0;

  std::vector<CacheSlots> caches;  // Each matrix has the same share of its slices cached.
  size_t bytes = 0;
};

struct PinnedLayout {
  PinnedLayout(const OffloadSetup& setup, std::byte* memory);

  Mailbox* mailbox = nullptr;
  Operands operands;
  size_t bytes = 0;
};

// In the order of Matrix::offloaded.
std::vector<MatrixShape> MatricesOf(const OffloadSetup& setup);

}  // namespace winnow::offload
