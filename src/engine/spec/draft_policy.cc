#include "engine/spec/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "base/log.h"
#include "base/numeric.h"

namespace winnow {
namespace {

constexpr double kCostWeight = 0.2;          // Of a new measurement.
constexpr double kCostOutlier = 2;           // One counts as at most this many times what was expected.
constexpr int kCostMemory = 2048;            // Observations, after which a size that they do not include is forgotten.
constexpr double kAcceptanceMemory = 0.998;  // What is left of the counts after each update.

// Of first drafts. GLM-5.2's is 0.84, and from about this share on the full depth pays for a lone sequence.
constexpr double kGoodAcceptance = 0.7;
constexpr double kTrustedDrafts =
    8;  // So many count as accepted from the start, so that a little bad luck does no harm.
constexpr double kInheritedFailures = 2;  // From a sequence whose drafts failed. Two more of its own then suffice.
constexpr double kUselessAcceptance = 0.1;

}  // namespace

void CostCurve::Observe(int rows, double milliseconds) {
  Point& point = points_.try_emplace(rows, Point{milliseconds, 0}).first->second;
  point.milliseconds =
      std::lerp(point.milliseconds, std::min(milliseconds, kCostOutlier * point.milliseconds), kCostWeight);
  point.seen = ++observations_;
  if (observations_ % kCostMemory != 0) return;
  std::erase_if(points_, [this](const auto& entry) { return entry.second.seen <= observations_ - kCostMemory; });
}

// More rows never take less time in all, nor more time each.
double CostCurve::At(int rows) const {
  const auto above = points_.lower_bound(rows);
  if (above == points_.end()) return points_.rbegin()->second.milliseconds;
  const double share = above->second.milliseconds * rows / above->first;
  if (above == points_.begin() || above->first == rows) return share;
  return std::max(share, std::prev(above)->second.milliseconds);
}

DraftPolicy::DraftPolicy(const SpeculationOptions& options, int max_depth, int stages, int lanes, bool costly_rows)
    : options_(options),
      max_depth_(max_depth),
      lanes_(lanes),
      costly_rows_(costly_rows),
      stages_(stages),
      acceptance_(max_depth) {
  if (options.method != DraftMethod::kNgram) return;
  draft_.Observe(/*rows=*/1, /*milliseconds=*/0);  // There are no draft passes.
  options_.warns = false;                          // Few matches are no fault.
}

void DraftPolicy::Observe(const Timing& timing) {
  if (timing.stage == Timing::kDraftPass) return draft_.Observe(timing.rows, timing.milliseconds);
  const int chain = 1 + timing.passes;
  const double drafting = draft_.IsKnown() ? timing.passes * draft_.At(timing.rows / chain) : 0;
  // No pass takes longer than the model's own.
  stages_[timing.stage].Observe(timing.rows, std::max(timing.milliseconds - drafting, timing.milliseconds / chain));
}

void DraftPolicy::Acceptance::Fade() {
  tried *= kAcceptanceMemory;
  accepted *= kAcceptanceMemory;
}

void DraftPolicy::Acceptance::Count(bool is_accepted) {
  tried += 1;
  accepted += is_accepted ? 1 : 0;
}

bool DraftPolicy::Acceptance::IsPoor() const {
  return accepted + kTrustedDrafts < kGoodAcceptance * (tried + kTrustedDrafts);
}

void DraftPolicy::Observe(const Update& update) {
  for (Acceptance& position : acceptance_) position.Fade();
  for (int i = 0; i < std::ssize(update.drafts) && i <= update.accepted_drafts; ++i) {
    acceptance_[(update.first_draft + i) % max_depth_].Count(i < update.accepted_drafts);
  }
  recent_.Fade();
  if (!update.drafts.empty()) recent_.Count(update.accepted_drafts > 0);
  if (update.finish_reason) recent_ = {.tried = recent_.IsPoor() ? kInheritedFailures : 0};
  WarnIfDraftsAreUseless();
}

void DraftPolicy::WarnIfDraftsAreUseless() {
  if (warned_ || !options_.warns || max_depth_ == 0 || !acceptance_.front().IsPoor()) return;
  const double share = acceptance_.front().accepted / acceptance_.front().tried;
  if (share >= kUselessAcceptance) return;
  warned_ = true;
  LogWarning(
      "{:.0f}% of recent drafts were accepted, so {}. If that lasts, check that the MTP layer belongs to this "
      "model",
      100 * share, options_.adaptive ? "drafting pauses whenever it does not pay" : "drafting slows requests down");
}

DraftPlan DraftPolicy::Choose(int sequences) const {
  const auto stages = static_cast<int>(stages_.size());
  const bool may_wave = options_.waves && max_depth_ > 0 && sequences < stages;
  const bool rows_are_free = sequences == 1 && !costly_rows_;
  if (stages == 1 && ((rows_are_free && !recent_.IsPoor()) || !KnowsCosts())) return {.depth = max_depth_};
  if (!options_.adaptive || !KnowsCosts()) {
    const bool waves = may_wave && 2 * sequences <= stages;
    const int depth = options_.adaptive && !waves ? std::min(max_depth_, 1) : max_depth_;
    return {.depth = depth, .waves = waves, .refill = waves ? depth / 2 : depth};
  }

  DraftPlan best;
  double best_rate = 1 / RoundTime(best, sequences, 1);
  // Each position starts from the one before it, and the first from certainty. As the counts fade at a depth that is
  // not in use, it therefore gets tried again.
  double chance = 1;
  double survival = 1;
  double tokens = 1;
  bool proven = true;  // A batch pays for every row, so it ventures only one draft past those that have been tried.
  for (int depth = 1; depth <= max_depth_; ++depth) {
    chance = (acceptance_[depth - 1].accepted + chance) / (acceptance_[depth - 1].tried + 1);
    survival *= chance;
    tokens += survival;
    for (const bool waves : {false, true}) {
      if (waves ? !may_wave : !proven) continue;
      const DraftPlan draft_plan{.depth = depth, .waves = waves, .refill = waves ? Refill(depth) : depth};
      if (const double rate = tokens / RoundTime(draft_plan, sequences, tokens); rate > best_rate) {
        best = draft_plan;
        best_rate = rate;
      }
    }
    proven = proven && acceptance_[depth - 1].tried >= 1;
  }
  return best;
}

bool DraftPolicy::KnowsCosts() const { return draft_.IsKnown() && std::ranges::all_of(stages_, &CostCurve::IsKnown); }

// A round takes as long as one sequence waits for it, or as the busiest stage or device works on all of them.
double DraftPolicy::RoundTime(const DraftPlan& draft_plan, int sequences, double tokens) const {
  const int groups = std::min(sequences, static_cast<int>(stages_.size()));
  const int batch = CeilDiv(sequences, groups);
  const int steps = draft_plan.waves ? 1 + draft_plan.depth : 1;
  const int rows = draft_plan.waves ? batch : batch * (1 + draft_plan.depth);
  const double drafting = draft_plan.depth * draft_.At(batch);

  double latency = draft_plan.waves ? (tokens - 1) * WavePeriod() : drafting;
  double busiest = 0;
  double work = 0;
  for (const CostCurve& stage : stages_) {
    const double cost = stage.At(rows);
    // The last stage runs only the waves that stand.
    const double busy = &stage == &stages_.back() ? (draft_plan.waves ? tokens : 1) * cost + drafting : steps * cost;
    latency += cost;
    busiest = std::max(busiest, busy);
    work += busy;
  }
  return std::max({latency, groups * busiest, groups * work / lanes_});
}

double DraftPolicy::WavePeriod() const {
  double period = draft_.At(1);
  for (const CostCurve& stage : stages_) period = std::max(period, stage.At(1));
  return period;
}

// Lengthening runs the draft layer over the whole chain, and holds up the waves behind. So it is done as often as the
// last stage's idle time between waves pays for.
int DraftPolicy::Refill(int depth) const {
  const double idle = WavePeriod() - stages_.back().At(1);
  const double passes = depth * draft_.At(1);
  return passes < depth * idle ? depth - static_cast<int>(std::ceil(passes / idle)) : 0;
}

}  // namespace winnow
