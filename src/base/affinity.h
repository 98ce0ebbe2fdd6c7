#pragma once

#include <filesystem>
#include <span>
#include <vector>

namespace winnow {

// The numbers in a file of sysfs, such as 0-15,32-47. None if it is absent.
std::vector<int> ReadIdList(const std::filesystem::path& path);

// The cores that the process was started on, whatever this thread is confined to now.
const std::vector<int>& ProcessCores();

// Of the cores that this thread may use, those on a PCI device's NUMA node. `device` is its folder in sysfs. There are
// none if that is unknown, or if they are so few that threads would queue for them while other cores are idle.
std::vector<int> CoresNear(const std::filesystem::path& device);

// While it lives, this thread runs only on those cores, unless there are none. Threads that it starts inherit them, and
// memory that it touches first comes from their node.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(std::span<const int> cores);
  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;
  ~ScopedAffinity();

 private:
  std::vector<int> before_;
};

}  // namespace winnow
