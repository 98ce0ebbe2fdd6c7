// Each GPU has a range of addresses, and pinned memory has one more. No address is used twice, so a stale pointer
// faults.

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "base/numeric.h"
#include "state.h"
#include "threads.h"

namespace emulator {
namespace {

constexpr size_t kMemoryBytes = size_t{4} << 30;
constexpr size_t kRangeBytes = size_t{1} << 40;
constexpr size_t kPageBytes = size_t{64} << 10;
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::byte* const ranges =
    static_cast<std::byte*>(mmap(nullptr, (kGpus + 1) * kRangeBytes, PROT_NONE, kUnbacked, -1, 0));

std::mutex memory_mutex;
std::array<size_t, kGpus + 1> ends;
std::array<size_t, kGpus + 1> used;
std::map<void*, size_t> sizes;
std::map<const void*, size_t> registered;
std::atomic<int> waiting_collectives;

cudaError_t Allocate(void** memory, size_t bytes, int owner) {
  CountAllocation();
  const std::scoped_lock lock(memory_mutex);
  if (bytes >= kMemoryBytes - used[owner]) return cudaErrorMemoryAllocation;
  *memory = ranges + owner * kRangeBytes + ends[owner];
  mprotect(*memory, bytes, PROT_READ | PROT_WRITE);
  ends[owner] += winnow::RoundUp(bytes, kPageBytes) + kPageBytes;
  used[owner] += sizes[*memory] = bytes;
  return cudaSuccess;
}

cudaError_t Free(void* memory) {
  CurrentGpu();
  const int owner = OwnerOf(memory).value();
  Drain(owner == kPinned ? std::nullopt : std::optional(owner));
  const std::scoped_lock lock(memory_mutex);
  const size_t bytes = sizes.extract(memory).mapped();
  used[owner] -= bytes;
  if (mmap(memory, bytes, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0) != memory) return cudaErrorMemoryAllocation;
  return cudaSuccess;
}

bool IsRegistered(const void* start, size_t bytes) {
  const std::scoped_lock lock(memory_mutex);
  auto range = registered.upper_bound(start);
  if (range == registered.begin()) return false;
  --range;
  return static_cast<const std::byte*>(start) + bytes <= static_cast<const std::byte*>(range->first) + range->second;
}

// Sends a write on its way, and returns whether it arrives.
bool Deliver(const void* to, size_t bytes) {
  const std::optional<int> owner = OwnerOf(to);
  if (owner == RunningGpu()) return true;
  CrossLink(static_cast<double>(bytes));
  return owner == kPinned || Installed().peers != Peers::kDropWrites;
}

}  // namespace

Waiting::Waiting() { ++waiting_collectives; }
Waiting::~Waiting() { --waiting_collectives; }

void CountAllocation() {
  if (waiting_collectives > 0) BreakRule("memory is allocated or a kernel loaded while a collective waits for a peer");
  Count(&Counts::allocations);
}

std::optional<int> OwnerOf(const void* address) {
  const uintptr_t range = (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(ranges)) / kRangeBytes;
  return range <= kPinned ? std::optional(static_cast<int>(range)) : std::nullopt;
}

bool WasAllocated(const void* address) {
  const std::optional<int> owner = OwnerOf(address);
  const std::scoped_lock lock(memory_mutex);
  return owner && address < ranges + *owner * kRangeBytes + ends[*owner];
}

void RequireAccess(int gpu, const void* address) {
  const int owner = OwnerOf(address).value_or(kPinned);
  if (owner != gpu && owner != kPinned && !HasPeerAccess(gpu, owner)) BreakRule("a pointer belongs to another GPU");
}

bool SendPacket(const void* to, size_t bytes) {
  RequireAccess(RunningGpu(), to);
  if (NoteStore() && OwnerOf(to) != RunningGpu()) Spend(Installed().link_latency_seconds);
  return Deliver(to, bytes);
}

}  // namespace emulator

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::scoped_lock lock(emulator::memory_mutex);
  *total = emulator::kMemoryBytes;
  *free = *total - emulator::used[emulator::CurrentGpu()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return emulator::Allocate(memory, bytes, emulator::CurrentGpu());
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  emulator::NoteCores();
  return emulator::Allocate(memory, bytes, emulator::kPinned);
}

cudaError_t cudaFree(void* memory) { return emulator::Free(memory); }
cudaError_t cudaFreeHost(void* memory) { return emulator::Free(memory); }

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  emulator::CurrentGpu();
  emulator::CountAllocation();
  const std::scoped_lock lock(emulator::memory_mutex);
  emulator::registered[memory] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  emulator::CurrentGpu();
  const std::scoped_lock lock(emulator::memory_mutex);
  emulator::registered.erase(memory);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* memory, unsigned /*flags*/) {
  *mapped = memory;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, cudaStream_t stream) {
  using emulator::OwnerOf;
  const int gpu = emulator::CurrentGpu();
  if (bytes == 0) return cudaSuccess;
  if (OwnerOf(kind == cudaMemcpyHostToDevice ? to : from) != gpu) emulator::BreakRule("a copy is for another GPU");
  if (!OwnerOf(from) && !emulator::IsRegistered(from, bytes))
    emulator::BreakRule("an upload from pageable memory may wait for the GPU");
  emulator::RequireAccess(gpu, to);
  emulator::Enqueue(stream, [=] {
    if (kind != cudaMemcpyDeviceToDevice) emulator::Spend(bytes / emulator::Installed().link_bytes_per_second);
    if (kind != cudaMemcpyDeviceToDevice || emulator::Deliver(to, bytes)) std::memcpy(to, from, bytes);
  });
  return OwnerOf(to) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_stride, const void* from, size_t from_stride, size_t bytes,
                              size_t lines, int kind, cudaStream_t stream) {
  for (size_t line = 0; line < lines; ++line) {
    cudaMemcpyAsync(static_cast<std::byte*>(to) + line * to_stride,
                    static_cast<const std::byte*>(from) + line * from_stride, bytes, kind, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  emulator::RequireAccess(emulator::CurrentGpu(), to);
  emulator::Enqueue(stream, [=] { std::memset(to, byte, bytes); });
  return cudaSuccess;
}
