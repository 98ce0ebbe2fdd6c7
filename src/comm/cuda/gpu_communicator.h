#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>

#include "comm/communicator.h"

// A group of GPUs that does as it is told. gpu_group.cc finds out what works and what is fastest.
namespace winnow::cuda {

// Where the custom collectives have their LL buffers.
enum class LlMemory : uint8_t { kPeer, kHost };

// The bytes from which a collective takes its second algorithm. Only `nccl_all_reduce` changes any bit. An all-reduce
// of over kMaxExactRows rows takes NCCL in any case, if the group has it.
struct Crossovers {
  static constexpr size_t kNever = std::numeric_limits<size_t>::max();

  size_t two_shot_all_reduce = kNever;
  size_t nccl_all_reduce = kNever;
  size_t nccl_all_gather = kNever;
  size_t nccl_broadcast = kNever;
  size_t nccl_all_to_all = kNever;

  bool fast_links = false;  // See Communicator::HasFastLinks.
};

struct GpuGroup {
  Group ranks;
  std::shared_ptr<Crossovers> crossovers;  // Change them only while no rank is in a call.
};

// Throws Error if NCCL is wanted and cannot start.
GpuGroup MakeGpuGroup(std::span<Device* const> devices, const GroupOptions& options, LlMemory memory, bool with_nccl);

}  // namespace winnow::cuda
