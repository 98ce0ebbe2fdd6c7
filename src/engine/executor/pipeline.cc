#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/affinity.h"
#include "base/error.h"
#include "engine/executor/calibration.h"
#include "engine/executor/executor.h"
#include "engine/executor/hosts.h"
#include "engine/executor/pipeline_stage.h"
#include "engine/executor/pipeline_transport.h"
#include "engine/executor/step_masks.h"
#include "engine/watchdog.h"

namespace winnow {
namespace {

// Runs each of this host's stages on a thread of its own. Host 0's also keeps the steps that are in flight.
class Pipeline final : public Executor {
 public:
  Pipeline(const Deployment& deployment, std::function<void()> wake)
      : wake_(std::move(wake)),
        stall_timeout_(deployment.options.StallTimeout(deployment.ranks.devices.front()->IsGpu())),
        group_size_(deployment.options.tensor_parallel_size),
        first_stage_(deployment.options.FirstStage()),
        has_other_hosts_(deployment.options.cluster != nullptr),
        transport_(
            deployment, [this] { OnReport(); }, [this](const std::string& reason) { Fail(reason); }),
        stages_(deployment.options.HostStages()),
        passed_(stages_.size()),
        watchdog_(stall_timeout_, deployment.options.stall_clock, [this] { Fail(DescribeStall()); }) {
    Load(deployment);
    CalibrateOffloading(deployment.options, deployment.ranks);
    if (has_other_hosts_) AwaitHosts(deployment.options);
    try {
      for (int i = 0; i < std::ssize(stages_); ++i) threads_.emplace_back([this, i] { Main(i); });
      transport_.Listen();
    } catch (...) {
      Join();
      throw;
    }
  }

  ~Pipeline() override { Join(); }

  bool Advance(Scheduler& scheduler) override {
    ThrowFailure();
    for (Report& report : transport_.TakeReports()) {
      for (const Timing& timing : report.timings) scheduler.Observe(timing);
      scheduler.Absorb(in_flight_.front(), std::move(report.outcomes));
      if (!report.last) continue;
      scheduler.Retire(in_flight_.front());
      in_flight_.pop_front();
      if (in_flight_.empty()) watchdog_.End();
    }
    while (std::optional<Step> step = scheduler.Plan()) {
      if (in_flight_.empty()) watchdog_.Begin();
      transport_.SendStep(0, {.step = *step});
      if (step->IsMasked()) transport_.SendMasks(CollectMasks(*step, scheduler));
      in_flight_.push_back(std::move(*step));
    }
    WINNOW_CHECK(!in_flight_.empty() || scheduler.MayRest());
    return false;
  }

  void Stop() override {
    Join();
    ThrowFailure();
  }

 private:
  // All stages at once.
  void Load(const Deployment& deployment) {
    deployment.loading.Run(static_cast<int>(stages_.size()), [&](int i) {
      stages_[i] = std::make_unique<PipelineStage>(deployment, first_stage_ + i, transport_.LinkInto(i),
                                                   transport_.LinkOutOf(i));
    });
  }

  void Main(int stage) {
    const ScopedAffinity affinity(stages_[stage]->device().NearbyCores());
    try {
      try {
        for (;;) RunStep(stage);
      } catch (const Closed&) {
        stages_[stage]->device().Synchronize();  // Steps in flight still write to the link's memory and the worker's.
      }
    } catch (const std::exception& error) {
      Fail(fmt::format("rank {}: {}", RankOf(stage), error.what()));
    }
  }

  void RunStep(int stage) {
    StepMessage message = transport_.ReceiveStep(stage);
    if (transport_.LinkOutOf(stage) == nullptr) {
      stages_[stage]->Conclude(
          std::move(message), [this] { return transport_.ReceiveMasks(); },
          [this](Report report) { transport_.SendReport(std::move(report)); });
    } else {
      stages_[stage]->Relay(message);
      transport_.SendStep(stage + 1, std::move(message));
    }
    ++passed_[stage];
    watchdog_.Extend();
  }

  void OnReport() {
    watchdog_.Extend();
    wake_();
  }

  // Of a stage of this host, its first rank's number among all.
  int64_t RankOf(int64_t stage) const { return (first_stage_ + stage) * group_size_; }

  std::string DescribeStall() const {
    // Those before the culprit may be waiting for it, but those after it have run out of steps.
    int64_t stage = std::ssize(stages_) - 1;
    while (stage > 0 && passed_[stage] == passed_[stage - 1]) --stage;
    return fmt::format("the pipeline has stalled at rank {}{} for {} s, which is the --stall-timeout", RankOf(stage),
                       has_other_hosts_ ? " or after it" : "", stall_timeout_.count());
  }

  void Fail(const std::string& reason) {
    {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = reason;
    }
    transport_.Fail(reason);
    wake_();
  }

  void ThrowFailure() {
    const std::scoped_lock lock(mutex_);
    if (failure_) throw Error("{}", *failure_);
  }

  void Join() {
    watchdog_.End();
    transport_.Join();
    threads_.clear();
  }

  const std::function<void()> wake_;
  const std::chrono::duration<double> stall_timeout_;
  const int group_size_;
  const int first_stage_;
  const bool has_other_hosts_;
  PipelineTransport transport_;
  std::vector<std::unique_ptr<PipelineStage>> stages_;  // This host's.
  std::vector<std::atomic<uint64_t>> passed_;           // The steps that each has handed on.
  std::deque<Step> in_flight_;

  std::mutex mutex_;
  std::optional<std::string> failure_;  // The first.

  Watchdog watchdog_;  // Runs while steps are in flight.
  std::vector<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Executor> StartPipeline(const Deployment& deployment, std::function<void()> wake) {
  return std::make_unique<Pipeline>(deployment, std::move(wake));
}

}  // namespace winnow
