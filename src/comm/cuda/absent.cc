// Stands in for GPU groups and links in a build without CUDA, where no GPU can be opened.

#include "comm/groups.h"
#include "comm/link.h"

namespace winnow {

constexpr const char* kReason = "this build has no CUDA support";

Group ConnectGpus(std::span<Device* const> /*devices*/, const GroupOptions& /*options*/) { throw Error("{}", kReason); }

std::unique_ptr<Communicator> LoopBackGpu(Device& /*device*/, int /*ranks*/) { throw Error("{}", kReason); }

std::unique_ptr<Link> OpenNcclLink(Cluster& /*cluster*/, int /*peer*/, Device& /*device*/) {
  throw Error("{}", kReason);
}

}  // namespace winnow
