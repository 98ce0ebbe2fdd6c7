#include "device/offload/work_divider.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <set>

namespace winnow::offload {
namespace {

using Choices = std::vector<int32_t>;

constexpr MissCosts kAllOnTheBus = {.bus = 0, .cpu = 1};

class Divided : public testing::Test {
 protected:
  WorkDivider::Division Divide(WorkDivider& divider, const Choices& chosen) {
    return divider.Divide(chosen, *gpu_, cpu_);
  }
  std::span<const Job> GpuJobs() const { return std::span(gpu_->jobs, gpu_->job_count); }

  std::unique_ptr<WorkList> gpu_ = std::make_unique<WorkList>();
  std::vector<Job> cpu_;
};

TEST_F(Divided, TheBusAndTheCpuFinishTogether) {
  WorkDivider divider(/*experts=*/16, /*slices=*/8, /*cache_slots=*/0);
  divider.set_costs({.bus = 3e-3, .cpu = 1e-3});
  EXPECT_EQ(Divide(divider, {0, 1, 2, 3, 4, 5, 6, 7}).fetches, 16);
  EXPECT_EQ(cpu_.size(), 48);
}

TEST_F(Divided, TheBusTakesTheExpertsWithMostRows) {
  WorkDivider divider(16, 1, 0);
  divider.set_costs({.bus = 2.5, .cpu = 1, .cpu_row = 1});
  Divide(divider, {1, 9, 2, 9, 9, -1});
  ASSERT_EQ(GpuJobs().size(), 1);
  EXPECT_EQ(GpuJobs()[0].expert, 9);
}

TEST_F(Divided, TheLeastRecentlyUsedExpertIsEvicted) {
  WorkDivider divider(16, 2, 6);
  divider.set_costs(kAllOnTheBus);
  for (const int expert : {1, 2, 3, 1, 4}) Divide(divider, {expert});
  EXPECT_EQ(Divide(divider, {1, 3, 4}).hits, 6);
  EXPECT_EQ(Divide(divider, {2}).hits, 0);
}

TEST_F(Divided, EvenASlowBusFillsTheCacheButNeverFetchesWithoutOne) {
  for (const int slots : {0, 8}) {
    WorkDivider divider(16, 8, slots);
    divider.set_costs({.bus = 20, .cpu = 1});
    int hits = 0;
    for (int pass = 0; pass < 300; ++pass) hits = Divide(divider, {5}).hits;
    EXPECT_EQ(hits, slots);
    EXPECT_EQ(GpuJobs().size(), slots);
  }
}

TEST_F(Divided, EverySliceIsComputedOnceAndASlotHoldsWhatItsJobExpects) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const int experts = 2 + static_cast<int>(random() % 20);
    const int slices = 1 + static_cast<int>(random() % kMaxSlices);
    const int slots = static_cast<int>(random() % (experts * slices + 1));
    WorkDivider divider(experts, slices, slots);
    divider.set_costs({.bus = static_cast<double>(random() % 4), .cpu = 1, .cpu_row = 0.3});
    std::map<int, std::pair<int, int>> contents;
    for (int pass = 0; pass < 50; ++pass) {
      Choices chosen(random() % 12);
      for (int32_t& expert : chosen) expert = static_cast<int>(random() % (experts + 1)) - 1;
      Divide(divider, chosen);

      std::multiset<std::pair<int, int>> computed;
      const auto note = [&](const Job& job, bool on_cpu) {
        for (const int choice : std::span(gpu_->members + job.first, job.count)) {
          computed.emplace(choice, job.slice);
          EXPECT_EQ(chosen[choice], job.expert);
          EXPECT_EQ(gpu_->cpu_slices[choice] >> job.slice & 1, on_cpu);
        }
      };
      for (const Job& job : cpu_) note(job, true);
      std::set<int> used;
      for (const Job& job : GpuJobs()) {
        note(job, false);
        ASSERT_TRUE(job.slot < 0 ? job.fetched : job.slot < slots && used.insert(job.slot).second);
        const std::pair<int, int> slice(job.expert, job.slice);
        if (job.fetched) contents[job.slot] = slice;
        ASSERT_EQ(contents[job.slot], slice);
      }
      std::multiset<std::pair<int, int>> wanted;
      for (int i = 0; i < std::ssize(chosen) * slices; ++i) {
        if (chosen[i / slices] >= 0) wanted.emplace(i / slices, i % slices);
      }
      ASSERT_EQ(computed, wanted);
    }
  }
}

}  // namespace
}  // namespace winnow::offload
