#include "engine/scheduler/chunk_sizer.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "base/log.h"

namespace winnow {
namespace {

// Of the stall timeout. The rest is for the chunks that are planned before an earlier one has been timed.
constexpr double kBudgetShare = 0.25;
constexpr unsigned kFirstDoubling = 4096;

int DoublingsOf(int position) { return static_cast<int>(std::bit_width(position / kFirstDoubling)); }

int LimitAt(const std::map<int, int>& limits, int position) {
  return std::prev(limits.upper_bound(DoublingsOf(position)))->second;
}

}  // namespace

ChunkSizer::ChunkSizer(int stages, int most_rows, int first_rows, std::chrono::duration<double> stall_timeout)
    : most_rows_(most_rows),
      budget_milliseconds_(kBudgetShare * 1000 * stall_timeout.count()),
      stages_(stages, {{0, first_rows}}) {}

int ChunkSizer::Rows(int position) const {
  int rows = most_rows_;
  for (const Limits& limits : stages_) rows = std::min(rows, LimitAt(limits, position));
  return rows;
}

// A small step has more fixed cost in each row. So one that is quick shows only that at least so many would fit.
void ChunkSizer::Observe(const Timing& timing) {
  const double fit = timing.rows * budget_milliseconds_ / timing.milliseconds;
  const int rounded = fit >= most_rows_ ? most_rows_ : static_cast<int>(std::bit_floor(static_cast<unsigned>(fit)));
  const int fitting = std::max(rounded, kLeastRows);
  Limits& limits = stages_[timing.stage];
  const int before = LimitAt(limits, timing.prefill_position);
  const int after = timing.milliseconds > budget_milliseconds_ ? std::min(before, fitting) : std::max(before, fitting);
  limits[DoublingsOf(timing.prefill_position)] = after;
  if (after >= before) return;
  LogWarning(
      "A prefill chunk at position {} took {:.1f} s. To stay within --stall-timeout, such chunks now have {} rows",
      timing.prefill_position, timing.milliseconds / 1000, after);
}

}  // namespace winnow
