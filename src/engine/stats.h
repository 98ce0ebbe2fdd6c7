#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <vector>

#include "device/offload.h"
#include "engine/request.h"
#include "engine/step.h"

namespace winnow {

// One step, from its plan until the host has all its results.
struct StepTrace {
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
  int prefill_rows = 0;
  int tokens = 0;  // That it gave. A stale wave gives none.
};

// The counts include every update that has been delivered.
struct EngineStats {
  static constexpr int kStepBuckets = 16;

  int running = 0;
  int waiting = 0;
  double cache_usage = 0;  // From 0 to 1.

  std::array<int64_t, kStepBuckets> steps{};  // Those of up to 2^i rows, and over half that. The last has the rest.
  int64_t step_rows = 0;
  int64_t prefilled_tokens = 0;  // As they are computed.
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;   // Each prompt counts once, however often it is computed.
  int64_t prefix_queries = 0;  // Prompt tokens that were looked up in the cache...
  int64_t prefix_hits = 0;     // ...and found there.
  int64_t host_hits = 0;       // The rest that were found in host memory.
  int64_t stored_pages = 0;    // In host memory.
  int64_t loaded_pages = 0;
  int64_t generation_tokens = 0;
  int64_t drafts = 0;  // Rounds: one for each request in each step that verified drafts of it.
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
  std::vector<int64_t> accepted_per_position;  // [num_speculative_tokens]
  ExpertTraffic experts;                       // Of this host's ranks.

  std::vector<double> busy_seconds;     // [stages]
  std::vector<StepTrace> latest_steps;  // The oldest first.
};

// Counts what the scheduler tells it. The server's metrics come from here.
class StatsCounter {
 public:
  StatsCounter(int num_speculative_tokens, int stages);

  void OnPrefixLookup(int tokens, int hits, int host_hits);
  // Steps end in the order of their starts.
  void OnStepStart() { starts_.push_back(std::chrono::steady_clock::now()); }
  void OnStep(const Step& step);
  void OnTiming(const Timing& timing);
  void OnPreemption() { ++totals_.preemptions; }
  // `prompt_tokens` is 0 unless the update has its request's first results.
  void OnUpdate(const Update& update, int prompt_tokens);

  EngineStats Snapshot(int running, int waiting, double cache_usage) const;

 private:
  static constexpr size_t kTracedSteps = 64;

  void Trace(const Step& step);

  EngineStats totals_;
  std::deque<std::chrono::steady_clock::time_point> starts_;  // Of the steps in flight.
  int64_t traced_tokens_ = 0;
};

}  // namespace winnow
