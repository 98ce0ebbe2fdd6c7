#include <optional>
#include <utility>

#include "base/error.h"
#include "engine/executor/calibration.h"
#include "engine/executor/executor.h"
#include "engine/executor/step_masks.h"
#include "engine/executor/tp_group.h"

namespace winnow {
namespace {

class SingleStage final : public Executor {
 public:
  explicit SingleStage(const Deployment& deployment) : tp_group_(deployment, 0) {
    CalibrateOffloading(deployment.options, deployment.ranks);
  }

  // The device always has the next step queued while the host looks at the last one's tokens, except around a large
  // prefill. A request that arrives would wait for two of those, and launching one holds up the tokens before it.
  bool Advance(Scheduler& scheduler) override {
    const bool looks_ahead = !in_flight_ || (!in_flight_->split_off && in_flight_->PrefillRows() <= kMaxExactRows);
    std::optional<Step> next = looks_ahead ? scheduler.Plan() : std::nullopt;
    if (!next && !in_flight_) {
      WINNOW_CHECK(scheduler.MayRest());
      return false;
    }
    if (next) tp_group_.Launch(*next);
    if (in_flight_) {
      scheduler.Finish(*in_flight_, tp_group_.Finish(*in_flight_));
      for (const Timing& timing : tp_group_.Timings(*in_flight_)) scheduler.Observe(timing);
    }
    // Masks depend on the tokens and drafts that have just come back. The forward pass runs while they are built.
    if (next && next->IsMasked()) tp_group_.Resume(*next, CollectMasks(*next, scheduler));
    in_flight_ = std::move(next);
    return true;
  }

  void Stop() override { tp_group_.device().Synchronize(); }
  std::span<const int> Cores() const override { return tp_group_.device().NearbyCores(); }

 private:
  TpGroup tp_group_;
  std::optional<Step> in_flight_;
};

}  // namespace

std::unique_ptr<Executor> StartSingleStage(const Deployment& deployment) {
  return std::make_unique<SingleStage>(deployment);
}

}  // namespace winnow
