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

// All-reduces that give the same bits. In one shot, each rank sends all its values to every other. In two, each sums a
// part and shares the result, which takes two crossings of the link but only 2 / ranks of the bytes.
void LaunchOneShot(Stream& stream, const LlBuffers& buffers, const AllReduceOp& op);
void LaunchTwoShot(Stream& stream, const LlBuffers& buffers, const AllReduceOp& op);

void LaunchAllGather(Stream& stream, const LlBuffers& buffers, const AllGatherOp& op);
void LaunchBroadcast(Stream& stream, const LlBuffers& buffers, const BroadcastOp& op);
void LaunchAllToAll(Stream& stream, const LlBuffers& buffers, const AllToAllOp& op);
void LaunchCombineAttention(Stream& stream, const LlBuffers& buffers, const CombineAttentionOp& op);

}  // namespace winnow::cuda
