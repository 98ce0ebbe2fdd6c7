#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <optional>

#include "machine.h"

// What the parts of the emulator share.
namespace emulator {

[[noreturn]] void BreakRule(const char* rule);

const Machine& Installed();
void Count(int64_t Counts::* count, int64_t amount = 1);
void NoteCores();
std::optional<bool>& NcclUsesPeers();  // Unset until NCCL has read its environment.

// Both break a rule if the thread has selected no GPU.
int CurrentGpu();
void RequireCurrent(int gpu);
bool HasPeerAccess(int from, int to);

// Memory.
inline constexpr int kPinned = kGpus;
// A GPU, kPinned, or nothing for other memory.
std::optional<int> OwnerOf(const void* address);
bool WasAllocated(const void* address);
void RequireAccess(int gpu, const void* address);
void CountAllocation();

// While one lives, a collective is waiting for a peer.
struct Waiting {
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();
};

// Streams. Each runs its work on a thread of its own, unless a graph is recording it.
void Enqueue(cudaStream_t stream, std::function<void()> work);
// Waits for all that the streams of that GPU, or of all, have been given.
void Drain(std::optional<int> gpu);

// For that work: its GPU, and its time on the simulated clock.
int RunningGpu();
void Spend(double seconds);
void CrossLink(double bytes);

}  // namespace emulator
