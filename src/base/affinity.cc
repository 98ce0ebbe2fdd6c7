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

}  // namespace

std::vector<int> CoresNear(const std::filesystem::path& device) {
  constexpr size_t kMostNodes = 8;
  const std::vector<int> allowed = AllowedCores();
  std::vector<int> near;
  std::ifstream list(device / "local_cpulist");  // Such as 0-15,32-47.
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    std::ranges::copy_if(allowed, std::back_inserter(near), [&](int core) { return first <= core && core <= last; });
  }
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
