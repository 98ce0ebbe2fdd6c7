#include "device/offload/work_divider.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

namespace winnow::offload {

WorkDivider::Division WorkDivider::Divide(std::span<const int32_t> chosen, WorkList& gpu, std::vector<Job>& cpu) {
  GroupByExpert(chosen, gpu.members);
  // Rows cost the bus nothing. An expert that was used lately is the likeliest to repay its slot.
  std::ranges::sort(groups_, std::greater(),
                    [&](const Job& group) { return std::pair(group.count, cache_.LastUse(group.expert)); });
  const auto for_each_slice = [&](const auto& visit) {
    for (Job job : groups_) {
      for (int slice = 0; slice < slices_; ++slice) {
        job.slice = static_cast<uint8_t>(slice);
        job.slot = cache_.Slot(job.expert, slice);
        visit(job);
      }
    }
  };

  cache_.BeginPass();
  for (const Job& group : groups_) cache_.Use(group.expert);
  cpu.clear();
  for_each_slice([&](const Job& job) {
    if (job.slot < 0) cpu.push_back(job);
  });
  const int fetches = ChooseFetches(cpu);
  int count = fetches;
  for_each_slice([&](const Job& job) {
    if (job.slot >= 0) gpu.jobs[count++] = job;
  });
  gpu.job_count = count;

  bool has_room = cache_.capacity() > 0;
  for (int i = 0; i < fetches; ++i) {
    Job job = cpu[i];
    job.fetched = true;
    if (has_room) job.slot = cache_.Admit(job.expert, job.slice);
    has_room = job.slot >= 0;
    gpu.jobs[i] = job;
  }
  cpu.erase(cpu.begin(), cpu.begin() + fetches);

  std::array<uint8_t, kMaxExperts> cpu_slices{};
  for (const Job& job : cpu) cpu_slices[job.expert] |= 1 << job.slice;
  std::ranges::transform(chosen, gpu.cpu_slices, [&](int expert) { return expert < 0 ? 0 : cpu_slices[expert]; });
  return {.hits = count - fetches, .fetches = fetches};
}

// A counting sort.
void WorkDivider::GroupByExpert(std::span<const int32_t> chosen, int16_t* members) {
  std::array<int16_t, kMaxExperts> next{};
  for (const int expert : chosen) {
    if (expert >= 0) ++next[expert];
  }
  groups_.clear();
  int16_t first = 0;
  for (int expert = 0; expert < experts_; ++expert) {
    const int16_t count = std::exchange(next[expert], first);
    if (count > 0) groups_.push_back({.expert = static_cast<int16_t>(expert), .first = first, .count = count});
    first = static_cast<int16_t>(first + count);
  }
  for (int16_t choice = 0; const int expert : chosen) {
    if (expert >= 0) members[next[expert]++] = choice;
    ++choice;
  }
}

int WorkDivider::ChooseFetches(std::span<const Job> misses) {
  double cpu = 0;
  for (const Job& miss : misses) cpu += costs_.OnCpu(miss.count);
  int fetches = 0;
  for (; fetches < std::ssize(misses) && kGpuLatency + (fetches + 1) * costs_.bus < cpu; ++fetches) {
    cpu -= costs_.OnCpu(misses[fetches].count);
  }
  // Only fetches fill the cache. So a bus that is too slow to finish one in time still makes one now and then.
  if (fetches == 0 && cache_.capacity() > 0 && !misses.empty()) {
    constexpr double kCreditShare = 0.25;
    credit_ += kCreditShare * cpu;
    if (credit_ > costs_.bus) fetches = 1;
  }
  if (fetches > 0) credit_ = 0;
  return fetches;
}

}  // namespace winnow::offload
