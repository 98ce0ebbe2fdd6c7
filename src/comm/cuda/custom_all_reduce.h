#pragma once

#include <cuda_runtime.h>

#include "comm/communicator.h"
#include "comm/ll_protocol.h"
#include "device/cuda/stream.h"

namespace winnow::cuda {

// One rank's view of the mailboxes. With one rank it needs none.
struct Post {
  int rank = 0;
  int ranks = 1;
  int lanes = kMailLanes;  // How many to use.
  const uint4* inbox = nullptr;
  uint4* outboxes[kMaxGroupRanks] = {};  // Where this rank's packets start in each peer's mailbox.
  uint32_t* turns = nullptr;             // [kMailLanes] How many each lane has taken.
  Watch* watch = nullptr;
};

// The sum is in FP32 and in order of rank.
void LaunchExchange(Queue& queue, const Post& post, const AllReduceOp& op);
void LaunchExchange(Queue& queue, const Post& post, const AllGatherOp& op);

}  // namespace winnow::cuda
