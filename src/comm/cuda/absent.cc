// Stands in for GPU groups in a build without CUDA, where no GPU can be opened.

#include "comm/groups.h"

namespace winnow {

constexpr const char* kReason = "this build has no CUDA support";

Group ConnectGpus(std::span<Device* const> /*devices*/, const GroupOptions& /*options*/) { throw Error("{}", kReason); }

std::unique_ptr<Communicator> MirrorGpu(Device& /*device*/, int /*ranks*/) { throw Error("{}", kReason); }

}  // namespace winnow
