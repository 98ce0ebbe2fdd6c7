#pragma once

#include <cstddef>
#include <filesystem>

#include "device/device.h"

// What the operating system grants this process. `root` is the folder that holds proc/ and sys/.
namespace winnow::cpu {

// The machine's memory, or less under a control group's limit. File cache counts as free.
DeviceMemory HostMemory(const std::filesystem::path& root = "/");

// The cores in the affinity mask, or fewer under a control group's quota.
int UsableCores(const std::filesystem::path& root = "/");

// Pages that are committed when they are first touched. Throws Error if the system refuses them.
Buffer MapMemory(size_t bytes);

}  // namespace winnow::cpu
