#pragma once

#include "device/cuda/config.h"
#include "device/cuda/queue.h"
#include "device/sequence_ops.h"

namespace winnow::cuda {

// `draws` is [op.count, ceil(vocabulary / kSamplerPartTokens)].
void LaunchSample(Queue& queue, const SampleOp& op, Draw* draws);
void LaunchLogprobs(Queue& queue, const LogprobsOp& op);

}  // namespace winnow::cuda
