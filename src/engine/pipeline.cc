#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <numeric>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "engine/executor.h"
#include "engine/pipeline_stage.h"

namespace winnow {
namespace {

// Tickets go down the stages and reports come back, all as plain values. Activations take the links.
class Pipeline final : public Executor {
 public:
  Pipeline(const Deployment& deployment, std::function<void()> wake)
      : wake_(std::move(wake)),
        stall_timeout_(deployment.options.StallTimeout(deployment.ranks.devices.front()->IsGpu())),
        group_size_(deployment.options.tensor_parallel_size),
        ranks_(deployment.options.pipeline_parallel_size) {
    Connect(deployment);
    Load(deployment);
    try {
      for (int i = 0; i < std::ssize(ranks_); ++i) threads_.emplace_back([this, i] { Main(i); });
    } catch (...) {
      Close();
      throw;
    }
  }

  ~Pipeline() override { Join(); }

  std::optional<Clock::time_point> Advance(Scheduler& scheduler) override {
    ThrowFailure();
    for (Report& report : reports_.PopAll()) {
      for (const Timing& timing : report.timings) scheduler.Observe(timing);
      scheduler.Absorb(in_flight_.front(), std::move(report.outcomes));
      if (!report.last) continue;
      scheduler.Retire(in_flight_.front());
      in_flight_.pop_front();
    }
    while (std::optional<Step> step = scheduler.Plan()) {
      if (in_flight_.empty()) last_progress_ = Clock::now();
      ranks_.front().inbox.Push({.step = *step});
      // A masked sequence has no other step in flight, so its masks can be built while this one is on its way.
      if (step->IsMasked()) masks_.Push(scheduler.BuildMasks(*step));
      in_flight_.push_back(std::move(*step));
    }
    WINNOW_CHECK(!in_flight_.empty() || scheduler.IsIdle());
    return in_flight_.empty() ? std::nullopt : std::optional(CheckProgress());
  }

  void Stop() override {
    Join();
    ThrowFailure();
  }

 private:
  struct Rank {
    Device* device = nullptr;
    std::unique_ptr<Link> link;  // To the next.
    std::unique_ptr<PipelineStage> stage;
    Channel<Ticket> inbox;
    std::atomic<uint64_t> passed = 0;  // Steps that it has handed on.
  };

  void Connect(const Deployment& deployment) {
    for (size_t i = 0; i < ranks_.size(); ++i) ranks_[i].device = deployment.ranks.devices[i * group_size_].get();
    for (size_t i = 0; i + 1 < ranks_.size(); ++i) {
      const auto row =
          PipelineStage::RowBytes(deployment.checkpoint.config(), deployment.plan.StageLayers(static_cast<int>(i)).end);
      const size_t bytes = std::reduce(row.begin(), row.end()) * deployment.plan.capacity.rows;
      ranks_[i].link = OpenHostLink(*ranks_[i].device, *ranks_[i + 1].device, bytes);
    }
  }

  // All ranks at once.
  void Load(const Deployment& deployment) {
    std::vector<std::future<void>> loads;
    loads.reserve(ranks_.size());
    for (int i = 0; i < std::ssize(ranks_); ++i) {
      loads.push_back(std::async(std::launch::async, [this, &deployment, i] {
        ranks_[i].stage = std::make_unique<PipelineStage>(deployment, i, i > 0 ? ranks_[i - 1].link.get() : nullptr,
                                                          ranks_[i].link.get());
      }));
    }
    for (std::future<void>& load : loads) load.get();
  }

  void Main(int index) {
    try {
      try {
        for (;;) RunStep(index);
      } catch (const Closed&) {
        ranks_[index].device->Synchronize();  // Steps in flight still write to the link's memory and the worker's.
      }
    } catch (const std::exception& error) {
      Fail(fmt::format("rank {}: {}", index * group_size_, error.what()));
    }
  }

  void RunStep(int index) {
    Rank& rank = ranks_[index];
    Ticket ticket = rank.inbox.Pop();
    if (rank.link) {
      rank.stage->Relay(ticket);
      ranks_[index + 1].inbox.Push(std::move(ticket));
    } else {
      rank.stage->Conclude(std::move(ticket), masks_, [this](Report report) {
        reports_.Push(std::move(report));
        wake_();
      });
    }
    ++rank.passed;
    last_progress_ = Clock::now();
  }

  // Returns when the pipeline will count as stalled, unless a rank hands on a step before.
  Clock::time_point CheckProgress() {
    const auto deadline = last_progress_.load() + std::chrono::duration_cast<Clock::duration>(stall_timeout_);
    if (Clock::now() < deadline) return deadline;
    // Those before the culprit may be waiting for it, but those after it have run out of steps.
    size_t rank = ranks_.size() - 1;
    while (rank > 0 && ranks_[rank].passed == ranks_[rank - 1].passed) --rank;
    Close();
    throw Error("the pipeline has stalled at rank {} for {} s, which is the --stall-timeout", rank * group_size_,
                stall_timeout_.count());
  }

  void Fail(std::string reason) {
    {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::move(reason);
    }
    Close();
    wake_();
  }

  void ThrowFailure() {
    const std::scoped_lock lock(mutex_);
    if (failure_) throw Error("{}", *failure_);
  }

  void Close() {
    masks_.Close();
    for (Rank& rank : ranks_) {
      rank.inbox.Close();
      if (rank.link) rank.link->Close();
    }
  }

  void Join() {
    Close();
    threads_.clear();
  }

  const std::function<void()> wake_;
  const std::chrono::duration<double> stall_timeout_;
  const int group_size_;
  std::vector<Rank> ranks_;  // The first of each stage.
  Channel<Masks> masks_;     // To the last rank.
  Channel<Report> reports_;
  std::atomic<Clock::time_point> last_progress_;
  std::deque<Step> in_flight_;

  std::mutex mutex_;
  std::optional<std::string> failure_;  // The first.

  std::vector<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Executor> StartPipeline(const Deployment& deployment, std::function<void()> wake) {
  return std::make_unique<Pipeline>(deployment, std::move(wake));
}

}  // namespace winnow
