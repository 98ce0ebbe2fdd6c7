#include <atomic>
#include <chrono>
#include <deque>
#include <future>
#include <mutex>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "comm/wire.h"
#include "engine/executor/executor.h"
#include "engine/executor/hosts.h"
#include "engine/executor/pipeline_stage.h"
#include "engine/watchdog.h"

namespace winnow {
namespace {

// Tickets go down the stages and reports come back, all as plain values. Activations take the links.
// In a cluster, each host has a Pipeline for its own stages, and host 0's has the steps in flight.
class Pipeline final : public Executor {
 public:
  Pipeline(const Deployment& deployment, std::function<void()> wake)
      : wake_(std::move(wake)),
        stall_timeout_(deployment.options.StallTimeout(deployment.ranks.devices.front()->IsGpu())),
        group_size_(deployment.options.tensor_parallel_size),
        first_stage_(deployment.options.FirstStage()),
        cluster_(deployment.options.cluster),
        stations_(deployment.options.HostStages()),
        watchdog_(stall_timeout_, [this] { Fail(DescribeStall()); }) {
    Connect(deployment);
    Load(deployment);
    if (cluster_ != nullptr) AwaitHosts(deployment.options);
    try {
      for (int i = 0; i < std::ssize(stations_); ++i) threads_.emplace_back([this, i] { Main(i); });
      if (cluster_ != nullptr) ListenToHosts();
    } catch (...) {
      Close();
      throw;
    }
  }

  ~Pipeline() override { Join(); }

  bool Advance(Scheduler& scheduler) override {
    ThrowFailure();
    for (Report& report : reports_.PopAll()) {
      for (const Timing& timing : report.timings) scheduler.Observe(timing);
      scheduler.Absorb(in_flight_.front(), std::move(report.outcomes));
      if (!report.last) continue;
      scheduler.Retire(in_flight_.front());
      in_flight_.pop_front();
      if (in_flight_.empty()) watchdog_.End();
    }
    while (std::optional<Step> step = scheduler.Plan()) {
      if (in_flight_.empty()) watchdog_.Begin();
      stations_.front().inbox.Push({.step = *step});
      if (step->IsMasked()) SendMasks(scheduler.BuildMasks(*step));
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
  // A stage, and its place in the line.
  struct Station {
    Device* device = nullptr;    // Its first rank's.
    std::shared_ptr<Link> from;  // Null for the first stage of all...
    std::shared_ptr<Link> to;    // ...and for the last.
    std::unique_ptr<PipelineStage> stage;
    Channel<Ticket> inbox;
    std::atomic<uint64_t> passed = 0;  // Steps that it has handed on.
  };

  void Connect(const Deployment& deployment) {
    for (size_t i = 0; i < stations_.size(); ++i) stations_[i].device = deployment.ranks.devices[i * group_size_].get();
    stations_.front().from = deployment.ranks.from_host;
    stations_.back().to = deployment.ranks.to_host;
    for (int i = 0; i + 1 < std::ssize(stations_); ++i) {
      const int boundary = deployment.plan.StageLayers(first_stage_ + i).end;
      const auto row = PipelineStage::RowBytes(deployment.checkpoint.config(), boundary);
      const size_t bytes = std::reduce(row.begin(), row.end()) * deployment.plan.capacity.rows;
      stations_[i].to = stations_[i + 1].from = OpenHostLink(*stations_[i].device, *stations_[i + 1].device, bytes);
    }
  }

  // All stages at once.
  void Load(const Deployment& deployment) {
    std::vector<std::future<void>> loads;
    loads.reserve(stations_.size());
    for (int stage = first_stage_; Station & station : stations_) {
      loads.push_back(std::async(std::launch::async, [&station, &deployment, index = stage++] {
        station.stage = std::make_unique<PipelineStage>(deployment, index, station.from.get(), station.to.get());
      }));
    }
    for (std::future<void>& load : loads) load.get();
  }

  void ListenToHosts() {
    const int host = cluster_->host();
    if (host == 0) Listen<Report>(LastHost(), Topic::kReports, [this](Report report) { Deliver(std::move(report)); });
    if (host > 0) {
      Listen<Ticket>(host - 1, Topic::kTickets,
                     [this](Ticket ticket) { stations_.front().inbox.Push(std::move(ticket)); });
    }
    if (host == LastHost()) Listen<Masks>(0, Topic::kMasks, [this](Masks masks) { masks_.Push(std::move(masks)); });
  }

  template <typename Message>
  void Listen(int from, Topic topic, std::function<void(Message)> take) {
    threads_.emplace_back([this, from, topic, take = std::move(take)] {
      try {
        for (;;) take(Decode<Message>(cluster_->Receive(from, topic)));
      } catch (const Closed&) {
        if (const std::optional<std::string> failure = cluster_->Failure()) Fail(*failure);
        Close();
      } catch (const std::exception& error) {
        Fail(error.what());
      }
    });
  }

  int LastHost() const { return cluster_->hosts() - 1; }
  // Of a stage of this host, its first rank's number among all.
  int64_t RankOf(int64_t index) const { return (first_stage_ + index) * group_size_; }

  void SendMasks(Masks masks) {
    if (cluster_ != nullptr) return cluster_->Send(LastHost(), Topic::kMasks, Encode(masks));
    masks_.Push(std::move(masks));
  }

  void SendReport(Report report) {
    if (cluster_ != nullptr) return cluster_->Send(0, Topic::kReports, Encode(report));
    Deliver(std::move(report));
  }

  void Deliver(Report report) {
    watchdog_.Extend();
    reports_.Push(std::move(report));
    wake_();
  }

  void Main(int index) {
    try {
      try {
        for (;;) RunStep(index);
      } catch (const Closed&) {
        stations_[index].device->Synchronize();  // Steps in flight still write to the link's memory and the worker's.
      }
    } catch (const std::exception& error) {
      Fail(fmt::format("rank {}: {}", RankOf(index), error.what()));
    }
  }

  void RunStep(int index) {
    Station& station = stations_[index];
    Ticket ticket = station.inbox.Pop();
    if (!station.to) {
      station.stage->Conclude(std::move(ticket), masks_, [this](Report report) { SendReport(std::move(report)); });
    } else {
      station.stage->Relay(ticket);
      if (&station == &stations_.back()) {
        cluster_->Send(cluster_->host() + 1, Topic::kTickets, Encode(ticket));
      } else {
        stations_[index + 1].inbox.Push(std::move(ticket));
      }
    }
    ++station.passed;
    watchdog_.Extend();
  }

  std::string DescribeStall() const {
    // Those before the culprit may be waiting for it, but those after it have run out of steps.
    int64_t index = std::ssize(stations_) - 1;
    while (index > 0 && stations_[index].passed == stations_[index - 1].passed) --index;
    return fmt::format("the pipeline has stalled at rank {}{} for {} s, which is the --stall-timeout", RankOf(index),
                       cluster_ != nullptr ? " or after it" : "", stall_timeout_.count());
  }

  void Fail(const std::string& reason) {
    {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = reason;
    }
    if (cluster_ != nullptr) cluster_->Fail(reason);
    Close();
    wake_();
  }

  void ThrowFailure() {
    const std::scoped_lock lock(mutex_);
    if (failure_) throw Error("{}", *failure_);
  }

  void Close() {
    if (cluster_ != nullptr) cluster_->Stop();
    masks_.Close();
    for (Station& station : stations_) {
      station.inbox.Close();
      if (station.from) station.from->Close();
      if (station.to) station.to->Close();
    }
  }

  void Join() {
    watchdog_.End();
    Close();
    threads_.clear();
  }

  const std::function<void()> wake_;
  const std::chrono::duration<double> stall_timeout_;
  const int group_size_;
  const int first_stage_;
  Cluster* const cluster_;
  std::vector<Station> stations_;  // This host's.
  Channel<Masks> masks_;           // To the last stage.
  Channel<Report> reports_;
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
