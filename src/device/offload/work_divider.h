#pragma once

#include <span>
#include <vector>

#include "device/offload/expert_cache.h"
#include "device/offload/mailbox.h"

namespace winnow::offload {

// Seconds for one slice that is not cached.
struct MissCosts {
  double bus = 1;
  double cpu = 0;      // With one row.
  double cpu_row = 0;  // For each further one.

  double OnCpu(int rows) const { return cpu + (rows - 1) * cpu_row; }
};

// Divides the GEMMs of one matrix among its cache, the bus and the CPU, so that the last two finish together.
class WorkDivider {
 public:
  // Before the GPU has its work, and after its last fetch.
  static constexpr double kGpuLatency = 30e-6;

  struct Division {
    int hits = 0;
    int fetches = 0;
  };

  WorkDivider(int experts, int slices, int cache_slots)
      : experts_(experts), slices_(slices), cache_(experts, cache_slots) {}

  void set_costs(const MissCosts& costs) { costs_ = costs; }

  // Fills in the GPU's work and the CPU's jobs, and updates the cache. `chosen` has the expert of each choice, or -1.
  Division Divide(std::span<const int32_t> chosen, WorkList& gpu, std::vector<Job>& cpu);

 private:
  void GroupByExpert(std::span<const int32_t> chosen, int16_t* members);
  // How many of the first misses the bus takes.
  int ChooseFetches(std::span<const Job> misses);

  int experts_;
  int slices_;
  ExpertCache cache_;
  MissCosts costs_;
  double credit_ = 0;  // Seconds for which the bus has been idle since it last fetched.
  std::vector<Job> groups_;
};

}  // namespace winnow::offload
