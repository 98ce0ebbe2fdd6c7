#include <utility>

#include "base/error.h"
#include "engine/executor.h"
#include "engine/worker.h"

namespace winnow {
namespace {

class OneRank final : public Executor {
 public:
  explicit OneRank(const Deployment& deployment)
      : device_(*deployment.ranks.devices.front()),
        worker_(device_, deployment.checkpoint, deployment.plan.capacity, deployment.options.enforce_eager, {},
                deployment.progress(0)) {}

  // The device always has the next step queued while the host looks at the last one's tokens.
  std::optional<Clock::time_point> Advance(Scheduler& scheduler) override {
    std::optional<Step> next = scheduler.Plan();
    WINNOW_CHECK(next || in_flight_ || scheduler.IsIdle());
    if (next) worker_.Launch(*next);
    if (in_flight_) scheduler.Finish(*in_flight_, worker_.Finish(*in_flight_));
    // Masks depend on the tokens and drafts that have just come back. The forward pass runs while they are built.
    if (next && next->IsMasked()) worker_.Resume(*next, scheduler.BuildMasks(*next));
    in_flight_ = std::move(next);
    return scheduler.IsIdle() ? std::nullopt : std::optional(kAtOnce);
  }

  void Stop() override { device_.Synchronize(); }

 private:
  Device& device_;
  Worker worker_;
  std::optional<Step> in_flight_;
};

}  // namespace

std::unique_ptr<Executor> StartOneRank(const Deployment& deployment) { return std::make_unique<OneRank>(deployment); }

}  // namespace winnow
