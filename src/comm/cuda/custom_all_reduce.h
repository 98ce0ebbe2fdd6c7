#pragma once

#include <cuda_runtime.h>

#include "comm/communicator.h"
#include "comm/ll_protocol.h"
#include "device/cuda/stream.h"

namespace winnow::cuda {

// One rank's view of the LL buffers. With one rank it needs none.
struct LlBuffers {
  int rank = 0;
  int ranks = 1;
  int lanes = kLlLanes;  // How many to use.
  const uint4* receive_buffer = nullptr;
  uint4* send_buffers[kMaxGroupRanks] = {};  // Where this rank's packets start in each peer's LL buffer.
  uint32_t* epochs = nullptr;                // [kLlLanes] Each lane's epoch.
  Watch* watch = nullptr;
};

// The sum is in FP32 and in order of rank.
void LaunchCustomCollective(Stream& stream, const LlBuffers& buffers, const AllReduceOp& op);
void LaunchCustomCollective(Stream& stream, const LlBuffers& buffers, const AllGatherOp& op);

}  // namespace winnow::cuda
