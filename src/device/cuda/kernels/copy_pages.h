#pragma once

#include "device/cache_ops.h"
#include "device/cuda/stream.h"

namespace winnow::cuda {

void LaunchCopyPages(Stream& stream, const CopyPagesOp& op);

}  // namespace winnow::cuda
