#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "comm/link.h"
#include "device/device.h"
#include "engine/options.h"

namespace winnow {

// This host's ranks. Those that share a GPU or the CPU each have a Device, and so a stream, of their own.
struct Ranks {
  std::vector<std::unique_ptr<Device>> devices;
  std::vector<const DeviceSpec*> hardware;  // For each rank, the first device that shares its memory.
  int lanes = 1;                            // How many stages can run at the same time.
  std::vector<Group> groups;                // For each stage, under tensor parallelism. See ConnectStages.
  std::shared_ptr<Link> from_host;          // The host before this one, if any.
  std::shared_ptr<Link> to_host;
};

// The GPU of each rank. Throws Error unless the options name one for each, or none.
std::vector<int> RankGpus(const EngineOptions& options);

bool ShareDevices(std::span<const DeviceSpec* const> hardware);

// The ranks of a tensor-parallel group each choose a token's experts and keys, and must agree to the bit. Throws Error
// if a group's devices are of different generations.
void RequireUniformGroups(std::span<const DeviceSpec* const> hardware, int group_size);

// All are of the first one's kind. Unless the options set their threads, CPU ranks divide the cores.
Ranks OpenRanks(const EngineOptions& options);

// Makes the groups, for steps of up to `rows` rows of `width` values. It takes one stage after another, and nothing may
// load meanwhile: allocating can wait for a collective, which can wait for the rank that allocates.
void ConnectStages(const EngineOptions& options, int rows, int width, Ranks& ranks);

}  // namespace winnow
