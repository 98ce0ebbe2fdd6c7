#include <optional>
#include <utility>

#include "base/error.h"
#include "engine/executor/executor.h"
#include "engine/executor/step_masks.h"
#include "engine/executor/tp_group.h"

namespace winnow {
namespace {

class OneRank final : public Executor {
 public:
  explicit OneRank(const Deployment& deployment) : team_(deployment, 0) {}

  // The device always has the next step queued while the host looks at the last one's tokens.
  bool Advance(Scheduler& scheduler) override {
    std::optional<Step> next = scheduler.Plan();
    if (!next && !in_flight_) {
      WINNOW_CHECK(scheduler.MayRest());
      return false;
    }
    if (next) team_.Launch(*next);
    if (in_flight_) {
      scheduler.Finish(*in_flight_, team_.Finish(*in_flight_));
      for (const Timing& timing : team_.Timings(*in_flight_)) scheduler.Observe(timing);
    }
    // Masks depend on the tokens and drafts that have just come back. The forward pass runs while they are built.
    if (next && next->IsMasked()) team_.Resume(*next, CollectMasks(*next, scheduler));
    in_flight_ = std::move(next);
    return true;
  }

  void Stop() override { team_.device().Synchronize(); }

 private:
  Team team_;
  std::optional<Step> in_flight_;
};

}  // namespace

std::unique_ptr<Executor> StartOneRank(const Deployment& deployment) { return std::make_unique<OneRank>(deployment); }

}  // namespace winnow
