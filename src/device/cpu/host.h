#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

#include "device/device.h"

// What the operating system grants this process. `root` is the folder that holds proc/ and sys/.
namespace winnow::cpu {

// The machine's memory, or less under a control group's limit. File cache counts as free.
DeviceMemory HostMemory(const std::filesystem::path& root = "/");

// The cores in the affinity mask, or fewer under a control group's quota.
int UsableCores(const std::filesystem::path& root = "/");

struct ThreadPlace {
  int node = 0;            // Among the NUMA nodes that have threads, from 0.
  std::vector<int> cores;  // That it may run on.
};

// Spreads threads over the nodes of the `allowed` cores, and returns them by node. With 0, there is one for each
// physical core, but a logical one stays free for other threads. Each is pinned to its core, or only to its node if
// there are too many, or if a quota suggests that others use these cores too.
std::vector<ThreadPlace> PlaceThreads(int threads, std::span<const int> allowed,
                                      const std::filesystem::path& root = "/");

// Pages that are committed when they are first touched. Throws Error if the system refuses them.
Buffer MapMemory(size_t bytes);

}  // namespace winnow::cpu
