#pragma once

#include "device/cuda/config.h"
#include "device/cuda/stream.h"
#include "device/sequence_ops.h"

namespace winnow::cuda {

// `partial_samples` is [op.count, ceil(vocabulary / kPartialSampleTokens)].
void LaunchSample(Stream& stream, const SampleOp& op, PartialSample* partial_samples);
void LaunchPartialSample(Stream& stream, const PartialSampleOp& op);
void LaunchReduceSamples(Stream& stream, const ReduceSamplesOp& op);
void LaunchLogprobs(Stream& stream, const LogprobsOp& op);

}  // namespace winnow::cuda
