#pragma once

#include "base/error.h"
#include "comm/communicator.h"
#include "comm/ll_protocol.h"

// The kinds of group, behind ConnectGroup and ConnectLoopback.
namespace winnow {

Group ConnectThreads(std::span<Device* const> devices, const GroupOptions& options);
std::unique_ptr<Communicator> LoopBackThread(Device& device, int ranks);

Group ConnectGpus(std::span<Device* const> devices, const GroupOptions& options);
std::unique_ptr<Communicator> LoopBackGpu(Device& device, int ranks);

// Whether every rank gets the host's sums of so many rows, several times in a row.
bool AllReducesCorrectly(std::span<Device* const> devices, const Group& group, int rows);

Error RankTimeout(int rank, std::chrono::duration<double> timeout);

}  // namespace winnow
