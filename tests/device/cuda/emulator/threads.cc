#include "threads.h"

#include <algorithm>
#include <bit>
#include <boost/context/fiber.hpp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "state.h"

namespace emulator {
namespace {

using boost::context::fiber;

constexpr size_t kStackBytes = size_t{64} * 1024 + 256;  // The odd part spreads the stacks over the cache's sets.
constexpr size_t kGuardBytes = 1024;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int group;
};

struct Thread {
  fiber resume;
  std::deque<Copy> copies;
  int groups = 0;  // Committed so far.
  int loads = 0;   // Of packets, since it last stored one.
};

// Each mask has a bit for each lane.
struct Warp {
  uint32_t unfinished = 0;
  uint32_t meeting = 0;  // For the warp.
  uint32_t at_barrier = 0;
  uint32_t polling = 0;
  void* lanes[kLanes] = {};
  void (*combine)(void* const (&)[kLanes]) = nullptr;

  uint32_t Runnable() const { return unfinished & ~meeting & ~at_barrier & ~polling; }
};

struct Block {
  const std::function<void()>* body = nullptr;
  fiber scheduler;
  Thread threads[kMaxThreads];
  Warp warps[kMaxThreads / kLanes];
  int votes = 0;
  int last_votes = 0;
  size_t shared_bytes = 0;
  alignas(128) std::byte shared[kSharedBytes + kGuardBytes];
  alignas(64) std::byte stacks[kMaxThreads][kStackBytes];
};

constinit thread_local Block* block = nullptr;

[[noreturn]] void Fail(const char* what) {
  std::fprintf(stderr, "emulated GPU: %s, in thread %u of block (%u, %u, %u)\n", what, threadIdx.x, blockIdx.x,
               blockIdx.y, blockIdx.z);
  std::abort();
}

Warp& OwnWarp() { return block->warps[threadIdx.x / kLanes]; }
uint32_t OwnLane() { return 1U << threadIdx.x % kLanes; }
void Yield() { block->scheduler = std::move(block->scheduler).resume(); }

fiber RunThread(fiber&& scheduler) {
  block->scheduler = std::move(scheduler);
  (*block->body)();
  OwnWarp().unfinished &= ~OwnLane();
  return std::move(block->scheduler);
}

// Lends a fibre its thread's stack.
struct StackLender {
  unsigned thread;

  boost::context::stack_context allocate() const { return {kStackBytes, std::end(block->stacks[thread])}; }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
};

// Runs the threads until each has ended, is at a barrier, or polls. Returns whether any polls.
bool RunWarps(unsigned warps) {
  bool polls = false;
  for (unsigned index = 0; index < warps; ++index) {
    Warp& warp = block->warps[index];
    while (warp.Runnable() != 0) {
      threadIdx.x = index * kLanes + std::countr_zero(warp.Runnable());
      Thread& thread = block->threads[threadIdx.x];
      thread.resume = std::move(thread.resume).resume();
    }
    if (warp.meeting != 0 && warp.polling == 0) Fail("some lanes never reach an instruction of the whole warp");
    polls |= std::exchange(warp.polling, 0) != 0;
  }
  return polls;
}

void RunBlock() {
  const unsigned warps = blockDim.x / kLanes;
  std::memset(block->shared, 0xFF, block->shared_bytes + kGuardBytes);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    block->threads[i].resume = fiber(std::allocator_arg, StackLender{i}, RunThread);
    block->threads[i].copies.clear();
    block->threads[i].loads = 1;
  }
  std::fill_n(block->warps, warps, Warp{.unfinished = ~0U});

  for (bool at_barrier = true; at_barrier;) {
    for (std::optional<Waiting> waiting; RunWarps(warps); std::this_thread::yield()) {
      if (!waiting) waiting.emplace();
    }
    at_barrier = false;
    for (Warp& warp : std::span(block->warps, warps)) at_barrier |= std::exchange(warp.at_barrier, 0) != 0;
    block->last_votes = std::exchange(block->votes, 0);
  }
  const std::byte* guard = block->shared + block->shared_bytes;
  if (std::count(guard, guard + kGuardBytes, std::byte{0xFF}) != kGuardBytes) Fail("a write past the shared memory");
}

}  // namespace

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  static thread_local const auto kOwned = std::make_unique_for_overwrite<Block>();
  block = kOwned.get();
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (blockDim.x % kLanes != 0 || blockDim.y * blockDim.z != 1) Fail("a block must be a row of whole warps");
  block->body = &thread;
  block->shared_bytes = config.dynamicSmemBytes;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) RunBlock();
    }
  }
}

std::byte* SharedMemory() { return block->shared; }

void MeetWarp(void* mine, void (*combine)(void* const (&lanes)[kLanes])) {
  Warp& warp = OwnWarp();
  if (warp.meeting != 0 && warp.combine != combine) Fail("lanes meet at different instructions");
  warp.combine = combine;
  warp.lanes[threadIdx.x % kLanes] = mine;
  warp.meeting |= OwnLane();
  if (warp.meeting == ~0U) {
    combine(warp.lanes);
    warp.meeting = 0;
  }
  Yield();
}

int MeetBlock(bool vote) {
  block->votes += vote ? 1 : 0;
  OwnWarp().at_barrier |= OwnLane();
  Yield();
  return block->last_votes;
}

void NoteLoad() {
  if (++block->threads[threadIdx.x].loads % (kGpus + 1) != 0) return;
  OwnWarp().polling |= OwnLane();
  Yield();
}

bool NoteStore() { return std::exchange(block->threads[threadIdx.x].loads, 0) > 0 && threadIdx.x + blockIdx.x == 0; }

void StartCopy(void* to, const void* from, size_t bytes) {
  const auto offset = static_cast<size_t>(static_cast<std::byte*>(to) - block->shared);
  if (offset > block->shared_bytes - bytes) Fail("a copy to outside the shared memory");
  if ((offset | reinterpret_cast<uintptr_t>(from)) % bytes != 0) Fail("a misaligned copy");
  std::memset(to, 0xFF, bytes);
  Thread& thread = block->threads[threadIdx.x];
  thread.copies.push_back({to, from, bytes, thread.groups});
}

void CommitCopies() { ++block->threads[threadIdx.x].groups; }

void AwaitCopies(int pending_groups) {
  Thread& thread = block->threads[threadIdx.x];
  for (; !thread.copies.empty() && thread.copies.front().group < thread.groups - pending_groups;
       thread.copies.pop_front()) {
    const Copy& copy = thread.copies.front();
    copy.from != nullptr ? std::memcpy(copy.to, copy.from, copy.bytes) : std::memset(copy.to, 0, copy.bytes);
  }
}

}  // namespace emulator
