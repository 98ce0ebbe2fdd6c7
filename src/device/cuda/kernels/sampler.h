#pragma once

#include "device/cuda/config.h"
#include "device/cuda/stream.h"
#include "device/sequence_ops.h"

namespace winnow::cuda {

// `proposals` is [op.count, ceil(vocabulary / kProposalTokens)].
void LaunchSample(Queue& queue, const SampleOp& op, Proposal* proposals);
void LaunchPropose(Queue& queue, const ProposeOp& op);
void LaunchLogprobs(Queue& queue, const LogprobsOp& op);

}  // namespace winnow::cuda
