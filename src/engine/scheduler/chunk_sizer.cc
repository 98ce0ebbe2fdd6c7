#include "engine/scheduler/chunk_sizer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>

#include "base/log.h"

namespace winnow {
namespace {

// Of the stall timeout. The rest is for the chunks that are planned before an earlier one has been timed.
constexpr double kBudgetShare = 0.25;
constexpr unsigned kFirstDoubling = 4096;

constexpr int kStretch = 4096;
// A row costs more the later it comes. These are where it costs twice as much as at the start: by the steepest growth,
// which is that of the first few chunks, and by the growth from there on.
constexpr double kSteepestDoubling = 8 << 10;
constexpr double kUsualDoubling = 64 << 10;
// Attention gives each multiprocessor 8 rows at a time, so a few more than a multiple of this would leave most idle.
constexpr int kWaveRows = 1024;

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

int ChunkSizer::SharedRows(int position) const {
  const int most = Rows(position);
  const auto fitting = [&](int middle) { return static_cast<int>(std::clamp<double>(FittingRows(middle), 0, most)); };
  const int rows = fitting(position + fitting(position) / 2);
  return rows == most ? most : std::min(std::max(rows / kWaveRows * kWaveRows, kLeastSharedRows), most);
}

double ChunkSizer::FittingRows(int middle) const {
  double rows = most_rows_;
  for (const Stage& stage : stages_) {
    if (stage.paces.empty()) continue;
    const auto later = stage.paces.upper_bound(middle / kStretch);
    const Pace& pace = (later == stage.paces.begin() ? later : std::prev(later))->second;
    const auto row_milliseconds = [&](double doubling) {
      return pace.row_milliseconds * std::max((doubling + middle) / (doubling + pace.position), 1.0);
    };
    const double for_rows = kSharedMilliseconds / static_cast<double>(stages_.size()) - stage.decode_milliseconds -
                            kFixedRows * stage.best_row_milliseconds;
    const double efficient = (kEfficientRows + kWaveRows / 2.0) * stage.best_row_milliseconds;
    rows = std::min(
        rows, std::max(for_rows / row_milliseconds(kSteepestDoubling), efficient / row_milliseconds(kUsualDoubling)));
  }
  return rows;
}

// The fixed cost is only a guess, so less of it is taken off a small step, whose rows might otherwise seem too cheap.
void ChunkSizer::ObservePace(const Timing& timing) {
  Stage& stage = stages_[timing.stage];
  double& best = stage.best_row_milliseconds;
  const int efficient_rows = std::clamp(most_rows_, 2 * kFixedRows, kEfficientRows);
  if (timing.rows >= efficient_rows) best = std::min(best, timing.milliseconds / (timing.rows + kFixedRows));
  if (timing.rows < kLeastSharedRows || std::isinf(best)) return;
  const double fixed = best * (timing.rows < kFixedRows ? timing.rows / 2 : kFixedRows);
  const int middle = timing.prefill_position + timing.rows / 2;
  stage.paces[middle / kStretch] = {middle, std::max((timing.milliseconds - fixed) / timing.rows, best)};
}

// A small step has more fixed cost in each row. So one that is quick shows only that at least so many would fit.
void ChunkSizer::Observe(const Timing& timing) {
  if (timing.prefill_position < 0) {
    if (timing.stage != Timing::kDraftPass) stages_[timing.stage].decode_milliseconds = timing.milliseconds;
    return;
  }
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
