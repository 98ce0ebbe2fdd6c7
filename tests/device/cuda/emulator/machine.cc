// The GPUs, and what each thread has selected.

#include "machine.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

#include "state.h"
#include "threads.h"

namespace emulator {
namespace {

Machine installed;
Counts counts;
std::atomic<bool> peer_access[kGpus][kGpus];
std::mutex cores_mutex;
std::array<std::set<int>, kGpus> cores;
constinit thread_local int current_gpu = -1;

}  // namespace

void BreakRule(const char* rule) {
  std::fprintf(stderr, "emulated CUDA: %s\n", rule);
  std::abort();
}

void Install(const Machine& machine) {
  installed = machine;
  counts = {};
  cores = {};
  for (auto& from : peer_access) std::ranges::fill(from, false);
  NcclUsesPeers().reset();
}

const Machine& Installed() { return installed; }

std::optional<bool>& NcclUsesPeers() {
  static std::optional<bool> uses_peers;
  return uses_peers;
}

void Count(int64_t Counts::* count, int64_t amount) { std::atomic_ref(counts.*count) += amount; }

Counts ReadCounts() {
  const auto read = [](int64_t& count) { return std::atomic_ref(count).load(); };
  return {read(counts.allocations), read(counts.link_bytes), read(counts.nccl_calls), read(counts.busy_polls)};
}

void NoteCores() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  const std::scoped_lock lock(cores_mutex);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) cores[CurrentGpu()].insert(core);
  }
}

std::vector<int> CoresUsedFor(int gpu) {
  const std::scoped_lock lock(cores_mutex);
  return {cores[gpu].begin(), cores[gpu].end()};
}

int CurrentGpu() {
  if (current_gpu < 0) BreakRule("a thread has selected no GPU");
  return current_gpu;
}

void RequireCurrent(int gpu) {
  if (gpu != CurrentGpu()) BreakRule("a stream or an event belongs to another GPU than the selected one");
}

bool HasPeerAccess(int from, int to) { return peer_access[from][to]; }

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = emulator::kGpus;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {"Emulated GPU", 9, 0, 132, emulator::kSharedBytes};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int gpu) {
  const std::vector<std::string>& ids = emulator::installed.bus_ids;
  std::snprintf(id, length, "%s", gpu < std::ssize(ids) ? ids[gpu].c_str() : "none");
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= emulator::kGpus) return cudaErrorInvalidConfiguration;
  emulator::current_gpu = gpu;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = emulator::CurrentGpu();
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  const int gpu = emulator::CurrentGpu();
  if (peer == gpu || emulator::installed.peers == emulator::Peers::kAbsent) return cudaErrorInvalidConfiguration;
  return emulator::peer_access[gpu][peer].exchange(true) ? cudaErrorPeerAccessAlreadyEnabled : cudaSuccess;
}
