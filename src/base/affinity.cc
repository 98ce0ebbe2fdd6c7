#include "base/affinity.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <iterator>

namespace winnow {
namespace {

std::vector<int> AllowedCores() {
  cpu_set_t mask;
  std::vector<int> cores;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) cores.push_back(core);
  }
  return cores;
}

// A refusal costs only speed.
void AllowCores(std::span<const int> cores) {
  if (cores.empty()) return;
  cpu_set_t mask{};
  for (const int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof mask, &mask);
}

const std::vector<int> kProcessCores = AllowedCores();  // Before main, and so before any ScopedAffinity.

}  // namespace

std::vector<int> ReadIdList(const std::filesystem::path& path) {
  std::vector<int> ids;
  std::ifstream list(path);
  for (int id = 0; list >> id; list.ignore()) {
    int last = id;
    if (list.peek() == '-') list.ignore() >> last;
    while (id <= last) ids.push_back(id++);
  }
  return ids;
}

const std::vector<int>& ProcessCores() { return kProcessCores; }

std::vector<int> CoresNear(const std::filesystem::path& device) {
  constexpr size_t kMostNodes = 8;
  const std::vector<int> allowed = AllowedCores();
  std::vector<int> near;
  std::ranges::set_intersection(allowed, ReadIdList(device / "local_cpulist"), std::back_inserter(near));
  if (near.size() == allowed.size() || near.size() * kMostNodes < allowed.size()) near.clear();
  return near;
}

ScopedAffinity::ScopedAffinity(std::span<const int> cores) {
  if (cores.empty()) return;
  before_ = AllowedCores();
  AllowCores(cores);
}

ScopedAffinity::~ScopedAffinity() { AllowCores(before_); }

}  // namespace winnow
