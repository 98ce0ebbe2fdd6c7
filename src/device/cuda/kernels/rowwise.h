#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/stream.h"
#include "device/layer_ops.h"
#include "device/sequence_ops.h"

// Operations that are one small kernel each.
namespace winnow::cuda {

void LaunchRowwise(Queue& queue, const GatherOp& op);
void LaunchRowwise(Queue& queue, const JoinDraftInputOp& op);
void LaunchRowwise(Queue& queue, const OpenRowsOp& op);
void LaunchRowwise(Queue& queue, const ElectOp& op);
void LaunchRowwise(Queue& queue, const AcceptOp& op);
void LaunchRowwise(Queue& queue, const ExtendChainsOp& op);

}  // namespace winnow::cuda
