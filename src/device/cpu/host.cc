#include "device/cpu/host.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "base/affinity.h"
#include "base/error.h"

namespace winnow::cpu {
namespace {

namespace fs = std::filesystem;

// Word `index` of a file. Nothing if it is absent or not a count, which is how "max" and -1 say "unlimited".
std::optional<size_t> ReadCount(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t count = 0;
  for (int i = 0; i <= index; ++i) file >> count;
  return file && count >= 0 ? std::optional<size_t>(count) : std::nullopt;
}

// The count after the word `name`, or 0.
size_t ReadField(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != name) {
  }
  size_t count = 0;
  file >> count;
  return count;
}

// The folders whose limits bind this process: its control groups of either version, and their ancestors.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group)) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

// The cores' worth of time that control groups allow.
size_t CoreQuota(const fs::path& root) {
  size_t cores = std::numeric_limits<int>::max();
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    const bool unified = fs::exists(group / "cpu.max");
    const auto quota = ReadCount(group / (unified ? "cpu.max" : "cpu.cfs_quota_us"));
    const auto period = unified ? ReadCount(group / "cpu.max", 1) : ReadCount(group / "cpu.cfs_period_us");
    if (quota && period && *period > 0) cores = std::min(cores, CeilDiv(*quota, *period));
  }
  return cores;
}

// A logical core. They sort into the order in which threads take them.
struct Core {
  int sibling = 0;  // Its place among the allowed ones of its physical core.
  int rank = 0;     // And among those of its node that have that place.
  int node = 0;
  int id = 0;

  auto operator<=>(const Core&) const = default;
};

std::vector<Core> DescribeCores(std::span<const int> allowed, const fs::path& root) {
  const fs::path system = root / "sys/devices/system";
  std::map<int, int> node_of;
  for (const int node : ReadIdList(system / "node/online")) {
    for (const int id : ReadIdList(system / fmt::format("node/node{}/cpulist", node))) node_of[id] = node;
  }
  std::vector<Core> cores;
  std::map<std::pair<int, int>, int> counts;
  // Interrupts favour core 0, so it comes last.
  for (auto id = allowed.rbegin(); id != allowed.rend(); ++id) {
    int sibling = 0;
    for (const int other : ReadIdList(system / fmt::format("cpu/cpu{}/topology/thread_siblings_list", *id))) {
      if (other < *id && std::ranges::count(allowed, other) > 0) ++sibling;
    }
    cores.push_back({sibling, counts[{node_of[*id], sibling}]++, node_of[*id], *id});
  }
  std::ranges::sort(cores, std::less());
  return cores;
}

// A mapping starts with its own length, since a Buffer's deleter is given only the address.
constexpr size_t kHeaderBytes = 256;
constexpr size_t kHugePagesFrom = size_t{32} << 20;

void Unmap(std::byte* data) {
  size_t length = 0;
  std::memcpy(&length, data - kHeaderBytes, sizeof length);
  munmap(data - kHeaderBytes, length);
}

}  // namespace

DeviceMemory HostMemory(const fs::path& root) {
  DeviceMemory memory{.total = ReadField(root / "proc/meminfo", "MemTotal:") * 1024,
                      .free = ReadField(root / "proc/meminfo", "MemAvailable:") * 1024};
  for (const fs::path& group : ControlGroups(root, "memory")) {
    const bool unified = fs::exists(group / "memory.max");
    const auto limit = ReadCount(group / (unified ? "memory.max" : "memory.limit_in_bytes"));
    if (!limit) continue;
    const size_t used = ReadCount(group / (unified ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    const size_t cached = ReadField(group / "memory.stat", unified ? "active_file" : "total_active_file") +
                          ReadField(group / "memory.stat", unified ? "inactive_file" : "total_inactive_file");
    const size_t held = used - std::min(used, cached);
    memory.total = std::min(memory.total, *limit);
    memory.free = std::min(memory.free, *limit - std::min(*limit, held));
  }
  return memory;
}

int UsableCores(const fs::path& root) {
  cpu_set_t mask;
  const size_t cores =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  return std::max(1, static_cast<int>(std::min(cores, CoreQuota(root))));
}

std::vector<ThreadPlace> PlaceThreads(int threads, std::span<const int> allowed, const fs::path& root) {
  const std::vector<Core> cores = DescribeCores(allowed, root);
  const auto usable = static_cast<int>(std::min(cores.size(), CoreQuota(root)));
  const auto physical = static_cast<int>(std::ranges::count(cores, 0, &Core::sibling));
  if (threads == 0) threads = std::max(std::min(physical, usable - 1), 1);
  if (cores.empty()) return std::vector<ThreadPlace>(threads);

  const bool pinned = usable == std::ssize(cores) && threads <= usable;
  std::map<int, std::vector<ThreadPlace>> by_node;
  for (int thread = 0; thread < threads; ++thread) {
    const Core& own = cores[thread % cores.size()];
    ThreadPlace& place = by_node[own.node].emplace_back();
    for (const Core& core : cores) {
      if (pinned ? core.id == own.id : core.node == own.node) place.cores.push_back(core.id);
    }
  }
  std::vector<ThreadPlace> places;
  for (int index = 0; const auto& [node, of_node] : by_node) {
    for (const ThreadPlace& place : of_node) places.push_back({index, place.cores});
    ++index;
  }
  return places;
}

Buffer MapMemory(size_t bytes) {
  const size_t length = std::max(bytes, bytes + kHeaderBytes);  // If the sum wraps, mmap refuses `bytes` too.
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw Error("cannot allocate {} MiB of host memory: {}", bytes >> 20, std::generic_category().message(errno));
  }
  if (length >= kHugePagesFrom) madvise(mapping, length, MADV_HUGEPAGE);
  std::memcpy(mapping, &length, sizeof length);
  return {static_cast<std::byte*>(mapping) + kHeaderBytes, Unmap};
}

}  // namespace winnow::cpu
