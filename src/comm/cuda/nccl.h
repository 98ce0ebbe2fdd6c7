#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <array>
#include <cstddef>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/numeric.h"

namespace winnow::cuda {

// This process's ranks of an NCCL communicator. The library is opened at run time.
class Nccl {
 public:
  using Id = std::array<char, sizeof(ncclUniqueId)>;  // In a form that can be sent to another host.

  // These throw Error if the library is missing, or fails.
  static Id NewId();
  explicit Nccl(std::span<const int> gpus);
  // One of `ranks`, on this thread's GPU. It waits for the other processes to come with the same id.
  Nccl(const Id& id, int ranks, int rank);
  ~Nccl() { Abort(); }  // It waits until the graphs that hold its all-reduces are gone.

  // In place. Each rank calls them from a thread of its own.
  void AllReduce(int rank, Bf16* values, size_t count, cudaStream_t stream);
  void AllGather(int rank, std::byte* parts, size_t part_bytes, cudaStream_t stream);
  void Broadcast(int rank, std::span<std::byte> bytes, cudaStream_t stream);  // From rank 0.
  // From one array to another, each of [ranks, part]. The first call connects the ranks, and so waits for them.
  void AllToAll(int rank, const Bf16* from, Bf16* to, size_t part, cudaStream_t stream);
  // For a process with one rank.
  void Send(std::span<const std::byte> bytes, int to, cudaStream_t stream);
  void Receive(std::span<std::byte> bytes, int from, cudaStream_t stream);
  // Ends the kernels that are waiting. Later calls do nothing. It returns at once.
  void Abort();

 private:
  struct Rank {
    std::mutex mutex;
    ncclComm_t communicator = nullptr;
  };

  // Calls use(communicator), unless that has been aborted.
  template <typename Use>
  void Call(int rank, const char* doing, const Use& use);

  std::vector<Rank> ranks_;
  std::once_flag aborted_;
  std::vector<std::jthread> aborts_;  // One rank's may wait for another's.
};

}  // namespace winnow::cuda
