#pragma once

#include "device/cuda/stream.h"
#include "device/recurrent_ops.h"

namespace winnow::cuda {

void LaunchKeepRows(Stream& stream, const KeepRowsOp& op);
void LaunchPoolIndexKeys(Stream& stream, const PoolIndexKeysOp& op);

}  // namespace winnow::cuda
