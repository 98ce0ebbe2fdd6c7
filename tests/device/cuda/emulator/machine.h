#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The emulated machine, as a test sets it up and watches it. A call that breaks one of these rules ends the program:
//
// - A thread selects a GPU before any other call. CUDA would silently make a context on GPU 0.
// - Streams, events and device memory belong to one GPU. Another may use that memory only with peer access.
// - Nothing allocates memory or loads a kernel while a collective waits for a peer, since either may wait in turn.
// - Freeing memory waits for running kernels, so those must end.
namespace emulator {

inline constexpr int kGpus = 8;

enum class Peers : uint8_t {
  kWork,
  kAbsent,
  kDropWrites,  // As behind ACS or an IOMMU, where CUDA still advertises peer access.
};

enum class NcclState : uint8_t { kWorks, kFailsToStart, kHangs };

struct Machine {
  Peers peers = Peers::kWork;
  NcclState nccl = NcclState::kWorks;
  // Events read a simulated clock, which these advance. So what is timed on a GPU is the same in every run.
  double link_bytes_per_second = 100e9;
  double link_latency_seconds = 2e-6;
  double nccl_latency_seconds = 20e-6;
  std::vector<std::string> bus_ids;  // Of the first GPUs.
};

// No GPU may be in use. It also clears the counts, and makes NCCL read its environment again.
void Install(const Machine& machine);

struct Counts {
  int64_t allocations = 0;  // Of any memory, with NCCL's connections and kernels that are loaded late.
  int64_t link_bytes = 0;   // That GPUs have sent to one another, or through the host.
  int64_t nccl_calls = 0;
  int64_t busy_polls = 0;  // Queries of an unfinished event that followed another with no yield in between.
};

Counts ReadCounts();

// The cores on which threads were allowed to run when they launched graphs on that GPU, or pinned memory for it.
std::vector<int> CoresUsedFor(int gpu);

}  // namespace emulator
