#pragma once

#include "device/cuda/stream.h"
#include "device/cuda/workspace.h"
#include "device/gqa_ops.h"
#include "device/layer_ops.h"

// The operations that are made of products, as sequences of kernels.
namespace winnow::cuda {

void Project(Queue& queue, const Workspace& space, const ProjectOp& op);
void PrepareAttention(Queue& queue, const Workspace& space, const PrepareAttentionOp& op);
void ScoreKeys(Queue& queue, const ScoreKeysOp& op);
void Attend(Queue& queue, const Workspace& space, const AttendOp& op, bool selection_is_fresh);
void PrepareGrouped(Queue& queue, const Workspace& space, const PrepareGroupedOp& op);
void AttendGrouped(Queue& queue, const Workspace& space, const AttendGroupedOp& op);
void FeedForward(Queue& queue, const Workspace& space, const FeedForwardOp& op);
void Logits(Queue& queue, const Workspace& space, const LogitsOp& op);

}  // namespace winnow::cuda
