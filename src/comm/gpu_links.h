#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "comm/communicator.h"

// Finding out how GPUs can reach one another. The devices must be idle.
namespace winnow {

enum class PeerAccess : uint8_t {
  kWorks,
  kAbsent,
  kDisabled,  // By NCCL_P2P_DISABLE=1, or by GroupOptions.
  kBroken,    // CUDA offers it, but data does not arrive. PCIe ACS and IOMMUs do that.
};

// Where it is broken, this sets NCCL_P2P_DISABLE=1 for the whole process. NCCL reads that only once, so check every
// group before anything starts NCCL.
PeerAccess CheckPeerAccess(std::span<Device* const> devices, const GroupOptions& options);

// In bytes a second. Peer access must work.
double MeasurePeerBandwidth(Device& from, Device& to);

// Such as 2.28.9. Throws Error if the library is missing.
std::string NcclVersion();

struct AllReduceTrial {
  std::string algorithm;
  std::string error;
  std::vector<double> microseconds;  // For each number of rows, up to any error.
};

// Every algorithm that the group has, through peer memory only with options.peer_access.
std::vector<AllReduceTrial> TryAllReduces(std::span<Device* const> devices, const GroupOptions& options, bool with_nccl,
                                          std::span<const int> rows);

}  // namespace winnow
