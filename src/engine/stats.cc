#include "engine/stats.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace winnow {

StatsCounter::StatsCounter(int num_speculative_tokens, int stages) {
  totals_.accepted_per_position.resize(num_speculative_tokens);
  totals_.busy_seconds.resize(stages);
}

void StatsCounter::OnPrefixLookup(int tokens, int hits, int host_hits) {
  totals_.host_hits += host_hits;
  totals_.prefix_queries += tokens;
  totals_.prefix_hits += hits;
}

void StatsCounter::OnStep(const Step& step) {
  unsigned rows = 0;
  for (const Entry& entry : step.entries) {
    rows += entry.rows;
    if (!entry.IsChain()) totals_.prefilled_tokens += entry.rows;
  }
  for (const auto* swaps : {&step.changes.swaps.awaited, &step.changes.swaps.background}) {
    for (const PageSwap& swap : *swaps) {
      totals_.stored_pages += swap.store_to >= 0 ? 1 : 0;
      totals_.loaded_pages += swap.load_from >= 0 ? 1 : 0;
    }
  }
  totals_.step_rows += rows;
  ++totals_.steps[std::min<int>(std::bit_width(rows - 1), EngineStats::kStepBuckets - 1)];
  Trace(step);
}

// A lone stage does not time every step, but it is busy for as long as any is in flight.
void StatsCounter::Trace(const Step& step) {
  std::vector<StepTrace>& steps = totals_.latest_steps;
  const int64_t tokens = totals_.generation_tokens - std::exchange(traced_tokens_, totals_.generation_tokens);
  const StepTrace trace{starts_.front(), std::chrono::steady_clock::now(), step.PrefillRows(),
                        static_cast<int>(tokens)};
  starts_.pop_front();
  if (totals_.busy_seconds.size() == 1) {
    const auto since = steps.empty() ? trace.start : std::max(trace.start, steps.back().end);
    totals_.busy_seconds[0] += std::chrono::duration<double>(trace.end - since).count();
  }
  if (steps.size() == kTracedSteps) steps.erase(steps.begin());
  steps.push_back(trace);
}

void StatsCounter::OnTiming(const Timing& timing) {
  std::vector<double>& busy = totals_.busy_seconds;
  if (busy.size() > 1)
    (timing.stage == Timing::kDraftPass ? busy.back() : busy[timing.stage]) += timing.milliseconds / 1e3;
}

void StatsCounter::OnUpdate(const Update& update, int prompt_tokens) {
  totals_.prompt_tokens += prompt_tokens;
  totals_.generation_tokens += std::ssize(update.tokens);
  totals_.draft_tokens += std::ssize(update.drafts);
  totals_.accepted_tokens += update.accepted_drafts;
  for (int i = 0; i < std::ssize(update.drafts); ++i) {
    const size_t position = (update.first_draft + i) % totals_.accepted_per_position.size();
    totals_.drafts += position == 0 ? 1 : 0;
    totals_.accepted_per_position[position] += i < update.accepted_drafts ? 1 : 0;
  }
}

EngineStats StatsCounter::Snapshot(int running, int waiting, double cache_usage) const {
  EngineStats stats = totals_;
  stats.running = running;
  stats.waiting = waiting;
  stats.cache_usage = cache_usage;
  return stats;
}

}  // namespace winnow
