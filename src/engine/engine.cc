#include "engine/engine.h"

#include <atomic>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "base/affinity.h"
#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "checkpoint/checkpoint.h"
#include "comm/cluster.h"
#include "engine/executor/calibration.h"
#include "engine/executor/executor.h"
#include "engine/executor/hosts.h"
#include "engine/kv_events.h"
#include "engine/plan/memory_plan.h"
#include "engine/scheduler/scheduler.h"
#include "engine/startup_log.h"
#include "engine/validation.h"
#include "engine/warm_up.h"
#include "engine/watchdog.h"

namespace winnow {
namespace {

uint64_t RandomSeed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

std::vector<int32_t> EosTokens(const EngineOptions& options, int vocabulary) {
  std::vector<int32_t> tokens = ReadGenerationConfig(options.model, options.hf_overrides).eos_tokens;
  const std::optional<int32_t> extra = options.tokenizer_eos_token;
  if (extra && *extra < vocabulary && std::ranges::count(tokens, *extra) == 0) tokens.push_back(*extra);
  return tokens;
}

MemoryPlan Plan(const EngineOptions& options, const Checkpoint& checkpoint, Ranks& ranks) {
  if (options.cluster == nullptr) return PlanMemory(options, checkpoint, ranks.hardware);
  options.cluster->SetStallTimeout(options.StallTimeout(ranks.devices.front()->IsGpu()));
  CompareHosts(options, checkpoint, ranks);
  LinkHosts(options, ranks);  // First, so that the plan sees what NCCL has taken.
  return PlanHosts(options, checkpoint, ranks);
}

// Stages that offload experts share their host's CPU.
int Lanes(const EngineOptions& options, const MemoryPlan& plan, const Ranks& ranks) {
  return plan.capacity.offloads ? options.pipeline_parallel_size / options.HostStages() : ranks.lanes;
}

Ranks OneRankOn(std::unique_ptr<Device> device) {
  Ranks ranks{.hardware = {device.get()}};
  ranks.devices.push_back(std::move(device));
  return ranks;
}

}  // namespace

class Engine::Loop {
 public:
  Loop(const EngineOptions& options, Ranks ranks, const Checkpoint& checkpoint, const MemoryPlan& plan)
      : info_{.device_name = ranks.devices.front()->Name(),
              .vocabulary = checkpoint.config().vocabulary,
              .eos_token_ids = EosTokens(options, checkpoint.config().vocabulary),
              .max_model_len = plan.capacity.context,
              .max_logprobs = plan.capacity.top_logprobs,
              .num_speculative_tokens = plan.capacity.drafts,
              .synthetic_rates = options.speculation.synthetic_rates,
              .cache_pages = plan.capacity.pages,
              .page_tokens = plan.capacity.PageTokens(),
              .host_pages = plan.capacity.host_pages,
              .prefix_caching = plan.capacity.prefix_caching,
              .policy = options.scheduling.policy,
              .offloads = plan.capacity.offloads,
              .ranks = plan.ranks},
        seed_(options.seed ? *options.seed : RandomSeed()),
        ranks_(std::move(ranks)),
        scheduler_(plan.capacity, options.speculation, Lanes(options, plan, ranks_), options.scheduling) {
    if (options.kv_events && options.FirstStage() == 0) {
      kv_events_.emplace(*options.kv_events, plan.capacity, RandomSeed());
      scheduler_.pool().RecordEvents();
    }
    stats_ = scheduler_.Stats();
    ConnectStages(options, plan.capacity.rows, checkpoint.config().ResidualWidth(), ranks_);
    ParallelLoad loading(options, ShowLoading(options, plan));
    const Deployment deployment{options, checkpoint, plan, ranks_, loading};
    executor_ = VerifierFor(plan.capacity).FillsRowsOnDevice() ? StartSingleStage(deployment)
                                                               : StartPipeline(deployment, [this] { Wake(); });
    checkpoint.RequireUnchanged();
    const auto timeout = options.StallTimeout(ranks_.devices.front()->IsGpu());
    SizeChunks(options, plan.capacity);
    warm_up_traffic_ = ExpertTrafficOf(ranks_);
    watchdog_.emplace(timeout, options.stall_clock, [this, timeout] {
      Fail(fmt::format("a step has stalled for {} s, which is the --stall-timeout", timeout.count()));
    });
    thread_ = std::thread([this] { Main(); });
  }

  const EngineInfo& info() const { return info_; }

  RequestId Submit(Request request, UpdateCallback on_update) {
    const RequestId id = ++last_id_;
    Sequence sequence(std::move(request), info_, DeriveKey(seed_, id), [this] { Wake(); });
    const std::scoped_lock lock(mutex_);
    if (failure_) throw Error("The engine has failed: {}", *failure_);
    if (stopping_) throw Error("The engine is shutting down.");
    inbox_.arrivals.push_back({id, std::move(sequence), std::move(on_update)});
    wake_.notify_one();
    return id;
  }

  void Cancel(RequestId id) {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    inbox_.cancellations.push_back(id);
    wake_.notify_one();
  }

  EngineStats Stats() const {
    const std::scoped_lock lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(inbox_.arrivals.size());
    stats.experts = ExpertTrafficOf(ranks_) - warm_up_traffic_;
    return stats;
  }

  std::optional<std::string> Failure() const {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  void Stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
    ranks_.devices.front()->SelectForCleanUp();
  }

 private:
  struct Arrival {
    RequestId id;
    Sequence sequence;
    UpdateCallback on_update;
  };

  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancellations;
  };

  // The CPU has nothing to warm up, and its largest step can take minutes.
  void SizeChunks(const EngineOptions& options, const Capacity& capacity) {
    const bool on_gpu = ranks_.devices.front()->IsGpu();
    ChunkSizer& sizer = scheduler_.chunk_sizer();
    sizer = {capacity.stages, capacity.rows, on_gpu ? ChunkSizer::kLeastRows : capacity.rows,
             options.StallTimeout(on_gpu)};
    if (!on_gpu || options.FirstStage() > 0) return;
    const ScopedAffinity affinity(executor_->Cores());
    sizer = WarmUp(*executor_, capacity, info_, sizer, [this] { TakeMessages(/*busy=*/false); });
  }

  void Main() {
    const ScopedAffinity affinity(executor_->Cores());
    try {
      for (bool busy = false; TakeMessages(busy); Publish()) {
        watchdog_->Begin();
        busy = executor_->Advance(scheduler_);
        if (!watchdog_->End()) return;
      }
      executor_->Stop();
      EndOpenRequests({.finish_reason = FinishReason::kCancelled});
    } catch (const std::exception& error) {
      if (watchdog_->End()) Fail(error.what());
    }
  }

  void Fail(const std::string& reason) {
    LogError("The engine has failed: {}", reason);
    {
      const std::scoped_lock lock(mutex_);
      failure_ = reason;
    }
    EndOpenRequests({.finish_reason = FinishReason::kError, .error = reason});
  }

  void Wake() {
    {
      const std::scoped_lock lock(mutex_);
      woken_ = true;
    }
    wake_.notify_one();
  }

  // Unless `busy`, waits until there is something to do. Returns false when it is time to stop.
  bool TakeMessages(bool busy) {
    std::unique_lock lock(mutex_);
    wake_.wait(
        lock, [&] { return busy || stopping_ || woken_ || !inbox_.arrivals.empty() || !inbox_.cancellations.empty(); });
    woken_ = false;
    if (stopping_) return false;
    Inbox inbox = std::exchange(inbox_, {});
    stats_.waiting += static_cast<int>(inbox.arrivals.size());
    lock.unlock();

    for (Arrival& arrival : inbox.arrivals) {
      callbacks_.emplace(arrival.id, std::move(arrival.on_update));
      scheduler_.Add(arrival.id, std::move(arrival.sequence));
    }
    for (const RequestId id : inbox.cancellations) scheduler_.Cancel(id);
    return true;
  }

  void Publish() {
    {
      const std::scoped_lock lock(mutex_);
      stats_ = scheduler_.Stats();
    }
    if (kv_events_) kv_events_->Publish(scheduler_.pool().TakeEvents());
    for (Delivery& delivery : scheduler_.TakeDeliveries()) {
      const bool last = delivery.update.finish_reason.has_value();
      callbacks_.at(delivery.id)(std::move(delivery.update));
      if (last) callbacks_.erase(delivery.id);
    }
  }

  // Submit must already refuse new ones. This does without the scheduler, which a failure may have left mid-change.
  void EndOpenRequests(const Update& update) {
    std::unique_lock lock(mutex_);
    Inbox inbox = std::exchange(inbox_, {});
    stats_.running = stats_.waiting = 0;
    lock.unlock();

    for (Arrival& arrival : inbox.arrivals) callbacks_.emplace(arrival.id, std::move(arrival.on_update));
    for (const auto& [id, on_update] : std::exchange(callbacks_, {})) on_update(update);
  }

  const EngineInfo info_;
  const uint64_t seed_;
  std::atomic<RequestId> last_id_ = 0;
  ExpertTraffic warm_up_traffic_;

  // Guards this group of members.
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  Inbox inbox_;
  EngineStats stats_;
  std::optional<std::string> failure_;
  bool stopping_ = false;
  bool woken_ = false;  // By the executor, or by a mask.

  // Only the engine's thread uses these. Each comes after all that its own threads use.
  Ranks ranks_;
  Scheduler scheduler_;
  std::optional<KvEventPublisher> kv_events_;
  std::map<RequestId, UpdateCallback> callbacks_;  // After a stall, the watchdog's.
  std::unique_ptr<Executor> executor_;
  std::optional<Watchdog> watchdog_;
  std::thread thread_;
};

Engine::Engine(const EngineOptions& options) : Engine(options, OpenRanks(options)) {}

Engine::Engine(const EngineOptions& options, std::unique_ptr<Device> device)
    : Engine(options, OneRankOn(std::move(device))) {}

Engine::Engine(const EngineOptions& options, Ranks ranks) {
  const Checkpoint checkpoint = OpenCheckpoint(options);
  const std::vector<const DeviceSpec*> hardware = ranks.hardware;
  const MemoryPlan plan = Plan(options, checkpoint, ranks);
  const size_t before = AvailableBytes(hardware, /*with_driver=*/true);
  LogPlan(options, plan);
  if (!plan.Fits()) throw Error("{}", plan.Verdict());

  EngineOptions settled = options;
  if (!plan.capacity.offloads) settled.offload = {};
  if (options.cluster != nullptr) options.cluster->SetStallTimeout(settled.StallTimeout(hardware.front()->IsGpu()));
  loop_ = std::make_unique<Loop>(settled, std::move(ranks), checkpoint, plan);
  // The other threads leave the devices alone until a request comes.
  if (hardware.front()->IsGpu()) LogUse(options, plan, before, AvailableBytes(hardware, /*with_driver=*/false));
}

Engine::~Engine() { loop_->Stop(); }

const EngineInfo& Engine::info() const { return loop_->info(); }

void Engine::Validate(const Request& request) const { ValidateRequest(request, info()); }

RequestId Engine::Submit(Request request, UpdateCallback on_update) {
  Validate(request);
  return loop_->Submit(std::move(request), std::move(on_update));
}

void Engine::Cancel(RequestId id) { loop_->Cancel(id); }

EngineStats Engine::Stats() const { return loop_->Stats(); }

std::optional<std::string> Engine::Failure() const { return loop_->Failure(); }

}  // namespace winnow
