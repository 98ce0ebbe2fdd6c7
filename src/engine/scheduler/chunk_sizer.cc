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

constexpr int kStretch = 8192;
// A row costs at most twice as much at this position as at the start, and its cost grows in a line.
constexpr double kDoubleCostPosition = 64 << 10;

int DoublingsOf(int position) { return static_cast<int>(std::bit_width(position / kFirstDoubling)); }

int LimitAt(const std::map<int, int>& limits, int position) {
  return std::prev(limits.upper_bound(DoublingsOf(position)))->second;
}

}  // namespace

ChunkSizer::ChunkSizer(int stages, int most_rows, int first_rows, std::chrono::duration<double> stall_timeout)
    : most_rows_(most_rows),
      budget_milliseconds_(kBudgetShare * 1000 * stall_timeout.count()),
      stages_(stages, {.limits = {{0, first_rows}}}) {}

int ChunkSizer::Rows(int position) const {
  int rows = most_rows_;
  for (const Stage& stage : stages_) rows = std::min(rows, LimitAt(stage.limits, position));
  return rows;
}

// A step's fixed cost counts among its rows', so one chunk after another settles on the time that is wanted.
int ChunkSizer::SharedRows(int position) const {
  const int most = Rows(position);
  double rows = most;
  for (const Stage& stage : stages_) {
    if (!stage.paces.empty()) rows = std::min(rows, SharedMilliseconds(stage) / stage.RowMilliseconds(position));
  }
  return rows < most ? std::min(std::max(static_cast<int>(rows) / kLeastRows, 1) * kLeastRows, most) : most;
}

double ChunkSizer::Stage::RowMilliseconds(int position) const {
  const auto later = paces.upper_bound(position / kStretch);
  const Pace& pace = (later == paces.begin() ? later : std::prev(later))->second;
  return pace.row_milliseconds *
         std::max((kDoubleCostPosition + position) / (kDoubleCostPosition + pace.position), 1.0);
}

double ChunkSizer::SharedMilliseconds(const Stage& stage) const {
  constexpr double kWithFixedCost = 1.25;
  return std::max(kSharedMilliseconds / static_cast<double>(stages_.size()),
                  kWithFixedCost * kEfficientRows * stage.best_row_milliseconds);
}

// A short step is mostly fixed cost, so it can show only that rows are cheaper than was thought.
void ChunkSizer::ObservePace(const Timing& timing) {
  Stage& stage = stages_[timing.stage];
  const double row_milliseconds = timing.milliseconds / timing.rows;
  stage.best_row_milliseconds = std::min(stage.best_row_milliseconds, row_milliseconds);
  const bool is_short = timing.rows <= kMaxExactRows ||
                        (timing.rows < kEfficientRows && timing.milliseconds < SharedMilliseconds(stage) / 2);
  if (is_short && (stage.paces.empty() || row_milliseconds > stage.RowMilliseconds(timing.prefill_position))) return;
  stage.paces[timing.prefill_position / kStretch] = {timing.prefill_position, row_milliseconds};
}

// A small step has more fixed cost in each row. So one that is quick shows only that at least so many would fit.
void ChunkSizer::Observe(const Timing& timing) {
  ObservePace(timing);
  const double fit = timing.rows * budget_milliseconds_ / timing.milliseconds;
  const int rounded = fit >= most_rows_ ? most_rows_ : static_cast<int>(std::bit_floor(static_cast<unsigned>(fit)));
  const int fitting = std::max(rounded, kLeastRows);
  Limits& limits = stages_[timing.stage].limits;
  const int before = LimitAt(limits, timing.prefill_position);
  const int after = timing.milliseconds > budget_milliseconds_ ? std::min(before, fitting) : std::max(before, fitting);
  limits[DoublingsOf(timing.prefill_position)] = after;
  if (after >= before) return;
  LogWarning(
      "A prefill chunk at position {} took {:.1f} s. To stay within --stall-timeout, such chunks now have {} rows",
      timing.prefill_position, timing.milliseconds / 1000, after);
}

}  // namespace winnow
