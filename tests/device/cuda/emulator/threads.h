#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <functional>

// Runs a grid one block at a time, with a fibre for each thread. A thread runs until it must wait for others, and the
// lowest that can run always does, so warps drift as far apart as their barriers let them. Each stream
// runs grids of its own, so ranks can wait for one another.
inline constinit thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr unsigned kLanes = 32;
inline constexpr unsigned kMaxThreads = 1024;
inline constexpr size_t kSharedBytes = size_t{227} * 1024;

// Aborts if the threads of a block can no longer all finish, or one writes past its shared memory.
void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// It starts each block as NaN.
std::byte* SharedMemory();

// Waits for the warp's other lanes, then calls `combine` once, with what each of them passed.
void MeetWarp(void* mine, void (*combine)(void* const (&lanes)[kLanes]));
// Waits for the block's unfinished threads, and returns how many passed true.
int MeetBlock(bool vote);

// For collectives. A thread that keeps loading is waiting for a peer, so it lets other threads and GPUs run.
void NoteLoad();
// Returns whether the store starts a round of the whole grid: it is the first of its first thread since a load.
bool NoteStore();
// Returns whether the write arrives.
bool SendPacket(const void* to, size_t bytes);

// An asynchronous copy poisons its destination at once, and arrives only when its thread waits for it. With a null
// source it brings zeros.
void StartCopy(void* to, const void* from, size_t bytes);
void CommitCopies();
void AwaitCopies(int pending_groups);

}  // namespace emulator
