#pragma once

#include <cstdint>

#include "device/cuda/queue.h"
#include "device/sequence_ops.h"

namespace winnow::cuda {

// The best of some tokens, by z + noise.
struct Draw {
  float score;
  int32_t token;
  float peak;  // The largest z among them, or infinity if a logit is not finite.
};

// `draws` is [op.count, ceil(vocabulary / kSamplerPartTokens)].
void LaunchSample(Queue& queue, const SampleOp& op, Draw* draws);
void LaunchLogprobs(Queue& queue, const LogprobsOp& op);

}  // namespace winnow::cuda
