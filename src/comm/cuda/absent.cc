// Stands in for GPU groups and links in a build without CUDA, where no GPU can be opened.

#include "comm/gpu_links.h"
#include "comm/groups.h"
#include "comm/link.h"

namespace winnow {

constexpr const char* kReason = "this build has no CUDA support";

Group ConnectGpus(std::span<Device* const> /*devices*/, const GroupOptions& /*options*/) { throw Error("{}", kReason); }

std::unique_ptr<Communicator> LoopBackGpu(Device& /*device*/, int /*ranks*/, int /*rank*/) {
  throw Error("{}", kReason);
}

std::unique_ptr<Link> OpenNcclLink(Cluster& /*cluster*/, int /*peer*/, Device& /*device*/) {
  throw Error("{}", kReason);
}

PeerAccess CheckPeerAccess(std::span<Device* const> /*devices*/, const GroupOptions& /*options*/) {
  return PeerAccess::kAbsent;
}

double MeasurePeerBandwidth(Device& /*from*/, Device& /*to*/) { throw Error("{}", kReason); }

std::string NcclVersion() { throw Error("{}", kReason); }

std::vector<AllReduceTrial> TryAllReduces(std::span<Device* const> /*devices*/, const GroupOptions& /*options*/,
                                          bool /*with_nccl*/, std::span<const int> /*rows*/) {
  throw Error("{}", kReason);
}

}  // namespace winnow
