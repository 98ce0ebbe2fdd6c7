#pragma once

#include <span>

#include "device/cuda/stream.h"
#include "device/cuda/workspace.h"
#include "device/ops.h"

// Operations as sequences of kernels.
namespace winnow::cuda {

// Decides what to fuse and to overlap, from each operation's neighbours in the list.
void LaunchOps(Stream& stream, const Workspace& space, std::span<const Op> ops);

// mla.cc
void Launch(Stream& stream, const Workspace& space, const PrepareMlaOp& op);
void Launch(Stream& stream, const Workspace& space, const ScoreKeysOp& op);
// `before` and `after` are its neighbours, or null.
void Launch(Stream& stream, const Workspace& space, const MlaOp& op, const Op* before, const Op* after);
void Launch(Stream& stream, const Workspace& space, const ValueUpOp& op, const Op* after);

// gqa.cc
void Launch(Stream& stream, const Workspace& space, const PrepareGqaOp& op);
void Launch(Stream& stream, const Workspace& space, const GqaOp& op);

// ffn.cc
void Launch(Stream& stream, const Workspace& space, const MlpOp& op);
void Launch(Stream& stream, const Workspace& space, const RouteOp& op);
void Launch(Stream& stream, const Workspace& space, const ExpertsOp& op);
void Launch(Stream& stream, const Workspace& space, const CombineOp& op);
// The same three, fused.
void LaunchMoe(Stream& stream, const Workspace& space, const RouteOp& route, const ExpertsOp& experts,
               const CombineOp& combine);
// Those of the layer's experts that `batch` has, from `first` on.
void LaunchExpertBatch(Stream& stream, const Workspace& space, const ExpertsOp& layer, const ExpertsOp& batch,
                       int first);

// offloaded_experts.cc
void LaunchOffloaded(Stream& stream, const Workspace& space, const ExpertsOp& op);

}  // namespace winnow::cuda
