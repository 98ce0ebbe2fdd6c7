#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "engine/options.h"
#include "engine/step.h"

namespace winnow {

// Milliseconds as a function of rows, learnt from measurements. Where there are none it guesses low, so that a size
// which might be cheap gets tried. It forgets, so that one which was dear gets tried again.
class CostCurve {
 public:
  void Observe(int rows, double milliseconds);
  bool IsKnown() const { return !points_.empty(); }
  double At(int rows) const;

 private:
  struct Point {
    double milliseconds;
    int64_t seen;  // The last observation.
  };

  std::map<int, Point> points_;
  int64_t observations_ = 0;
};

// Chooses how to speculate: whichever way promises the most tokens a second, by the acceptance and the costs that it
// has seen. On one stage a lone sequence has the full depth, which is set for that case, unless drafts often fail.
class DraftPolicy {
 public:
  // At most `lanes` of the stages can run at the same time. With `costly_rows`, as when each brings experts
  // from host memory, a lone sequence's depth goes by the costs too.
  DraftPolicy(const SpeculationOptions& options, int max_depth, int stages, int lanes, bool costly_rows = false);

  void Observe(const Timing& timing);
  // Of every update, with drafts or not.
  void Observe(const Update& update);

  DraftPlan Choose(int sequences) const;

 private:
  // The chance that a draft is accepted if `position` drafts before it were.
  struct Acceptance {
    double tried = 0;
    double accepted = 0;

    void Fade();
    void Count(bool is_accepted);
    bool IsPoor() const;
  };

  bool KnowsCosts() const;
  void WarnIfDraftsAreUseless();
  // Milliseconds in which every sequence gains `tokens`, the mean of a round.
  double RoundTime(const DraftPlan& draft_plan, int sequences, double tokens) const;
  // Between the waves of one sequence.
  double WavePeriod() const;
  int Refill(int depth) const;

  SpeculationOptions options_;
  int max_depth_;
  int lanes_;
  bool costly_rows_;
  std::vector<CostCurve> stages_;
  CostCurve draft_;
  std::vector<Acceptance> acceptance_;  // [max_depth]
  Acceptance recent_;  // Of first drafts, since a sequence last ended. So each lone one gets a chance of its own.
  bool warned_ = false;
};

}  // namespace winnow
