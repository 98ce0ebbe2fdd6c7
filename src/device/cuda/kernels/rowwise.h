#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/stream.h"
#include "device/layer_ops.h"
#include "device/sequence_ops.h"
#include "device/stream_ops.h"

// Operations that are one small kernel each.
namespace winnow::cuda {

void LaunchRowwise(Stream& stream, const GatherOp& op);
void LaunchRowwise(Stream& stream, const TransposeOp& op);
void LaunchRowwise(Stream& stream, const JoinDraftInputOp& op);
void LaunchRowwise(Stream& stream, const PrepareInputsOp& op);
void LaunchRowwise(Stream& stream, const AcceptOp& op);
void LaunchRowwise(Stream& stream, const AppendDraftsOp& op);

// streams.cu
void LaunchRowwise(Stream& stream, const GatherStreamsOp& op);
void LaunchRowwise(Stream& stream, const CollapseStreamsOp& op);
void LaunchRowwise(Stream& stream, const UpdateStreamsOp& op);

}  // namespace winnow::cuda
