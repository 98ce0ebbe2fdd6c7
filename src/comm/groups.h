#pragma once

#include "base/error.h"
#include "comm/communicator.h"
#include "comm/ll_protocol.h"

// The kinds of group, behind ConnectGroup and ConnectLoopback.
namespace winnow {

Group ConnectThreads(std::span<Device* const> devices, const GroupOptions& options);
std::unique_ptr<Communicator> LoopBackThread(Device& device, int ranks, int rank);

Group ConnectGpus(std::span<Device* const> devices, const GroupOptions& options);
std::unique_ptr<Communicator> LoopBackGpu(Device& device, int ranks, int rank);

// NCCL takes ranks that share a GPU only from version 2.30, and only on request.
bool NcclAccepts(bool shared_gpus);

Error RankTimeout(int rank, std::chrono::duration<double> timeout);

}  // namespace winnow
