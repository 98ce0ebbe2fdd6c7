#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/units.h"
#include "checkpoint/checkpoint.h"
#include "engine/memory_plan.h"
#include "engine/scheduler.h"
#include "engine/validation.h"
#include "engine/worker.h"

namespace winnow {
namespace {

uint64_t RandomSeed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

void LogPlan(const EngineOptions& options, const MemoryPlan& plan) {
  if (options.log_plan) {
    for (const std::string& line : plan.Report()) LogInfo("{}", line);
  }
  for (const std::string& warning : plan.warnings) LogWarning("{}", warning);
  if (!plan.Fits()) return;
  const RankPlan& rank = plan.ranks.front();
  LogInfo("Loading {} on {}: {} of weights, and {} of cache for {} tokens", options.model.string(), rank.device,
          Bytes(rank.weights), Bytes(rank.cache), plan.CacheTokens());
}

// A GPU reports only what is free, so what other programs took or gave back meanwhile counts too.
void LogUse(const RankPlan& plan, const DeviceMemory& before, const DeviceMemory& after) {
  const size_t available = before.free + before.driver;
  const size_t used = available - std::min(available, after.free);
  LogInfo("Using {} of GPU memory, {:.1f}% of the {} planned", Bytes(used),
          100 * static_cast<double>(used) / static_cast<double>(plan.Total()), Bytes(plan.Total()));
}

LoadProgress ShowLoading() {
  return [progress = std::shared_ptr<Progress>()](size_t done, size_t total) mutable {
    if (!progress) progress = std::make_shared<Progress>("Loaded", std::vector<Progress::Part>{{done, total}});
    progress->Set(0, done);
  };
}

}  // namespace

class Engine::Loop {
 public:
  Loop(const EngineOptions& options, std::unique_ptr<Device> device, const Checkpoint& checkpoint,
       const Capacity& capacity)
      : info_{.device_name = device->Name(),
              .vocabulary = checkpoint.config().vocabulary,
              .eos_token_ids = ReadGenerationConfig(options.model).eos_tokens,
              .max_model_len = capacity.context,
              .max_logprobs = capacity.top_logprobs,
              .num_speculative_tokens = capacity.drafts,
              .cache_pages = capacity.pages},
        seed_(options.seed ? *options.seed : RandomSeed()),
        device_(std::move(device)),
        worker_(*device_, checkpoint, capacity, options.enforce_eager, {}, ShowLoading()),
        scheduler_(capacity),
        stats_(scheduler_.Stats()),
        thread_([this] { Main(); }) {}

  const EngineInfo& info() const { return info_; }

  RequestId Submit(Request request, UpdateCallback on_update) {
    const std::scoped_lock lock(mutex_);
    if (failure_) throw Error("The engine has failed: {}", *failure_);
    if (stopping_) throw Error("The engine is shutting down.");
    const RequestId id = ++last_id_;
    inbox_.arrivals.push_back({id, Sequence(std::move(request), info_, DeriveKey(seed_, id)), std::move(on_update)});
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

  void Main() {
    try {
      Serve();
      device_->Synchronize();  // Steps in flight still write to the worker's memory.
      EndOpenRequests({.finish_reason = FinishReason::kCancelled});
    } catch (const std::exception& error) {
      LogError("The engine has failed: {}", error.what());
      {
        const std::scoped_lock lock(mutex_);
        failure_ = error.what();
      }
      EndOpenRequests({.finish_reason = FinishReason::kError, .error = error.what()});
    }
  }

  // The device always has the next step queued while the host looks at the last one's tokens.
  void Serve() {
    while (TakeMessages()) {
      std::optional<Step> next = scheduler_.Plan();
      WINNOW_CHECK(next || in_flight_ || scheduler_.IsIdle());
      if (next) worker_.Launch(*next);
      if (in_flight_) scheduler_.Finish(*in_flight_, worker_.Finish(*in_flight_));
      // Masks depend on the tokens and drafts that have just come back. The forward pass runs while they are built.
      if (next && next->IsMasked()) worker_.Resume(*next, scheduler_.BuildMasks(*next));
      in_flight_ = std::move(next);
      Publish();
    }
  }

  // Waits if there is nothing to do. Returns false when it is time to stop.
  bool TakeMessages() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] {
      return stopping_ || !scheduler_.IsIdle() || !inbox_.arrivals.empty() || !inbox_.cancellations.empty();
    });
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

  // Only the engine's thread uses these.
  std::unique_ptr<Device> device_;
  Worker worker_;
  Scheduler scheduler_;
  std::optional<Step> in_flight_;
  std::map<RequestId, UpdateCallback> callbacks_;

  // Guards the members after it.
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  Inbox inbox_;
  RequestId last_id_ = 0;
  EngineStats stats_;
  std::optional<std::string> failure_;
  bool stopping_ = false;

  std::thread thread_;
};

Engine::Engine(const EngineOptions& options) : Engine(options, OpenDevice(options.device)) {}

Engine::Engine(const EngineOptions& options, std::unique_ptr<Device> device) {
  const Checkpoint checkpoint(options.model, options.dummy_weights ? LoadFormat::kDummy : LoadFormat::kSafetensors);
  const DeviceSpec& spec = *device;
  const DeviceMemory before = spec.Memory();
  const MemoryPlan plan = PlanMemory(options, checkpoint, std::array{&spec});
  LogPlan(options, plan);
  if (!plan.Fits()) throw Error("{}", plan.Verdict());

  loop_ = std::make_unique<Loop>(options, std::move(device), checkpoint, plan.capacity);
  // The loop's thread leaves the device alone until a request comes.
  if (spec.IsGpu()) LogUse(plan.ranks.front(), before, spec.Memory());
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
