#pragma once

#include <cstdint>

#include "device/cuda/config.h"
#include "device/cuda/stream.h"
#include "device/recurrent_ops.h"

namespace winnow::cuda {

// Which of each sequence's tokens the stepwise kernel takes. If a sequence has no whole chunk, all come after them.
enum class KdaTokens : uint8_t { kAll, kBeforeChunks, kAfterChunks };

void LaunchStepwiseKda(Stream& stream, const KdaOp& op, KdaTokens tokens);
// `chunks` is [CeilDiv(rows, kKdaChunkTokens), heads], for its own use.
void LaunchChunkedKda(Stream& stream, const KdaOp& op, KdaChunk* chunks);

}  // namespace winnow::cuda
