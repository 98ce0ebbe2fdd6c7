#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/stream.h"
#include "device/layer_ops.h"
#include "device/sequence_ops.h"

// Operations that are one small kernel each.
namespace winnow::cuda {

void LaunchRowwise(Stream& stream, const GatherOp& op);
void LaunchRowwise(Stream& stream, const TransposeOp& op);
void LaunchRowwise(Stream& stream, const JoinDraftInputOp& op);
void LaunchRowwise(Stream& stream, const PrepareInputsOp& op);
void LaunchRowwise(Stream& stream, const AcceptOp& op);
void LaunchRowwise(Stream& stream, const AppendDraftsOp& op);

}  // namespace winnow::cuda
