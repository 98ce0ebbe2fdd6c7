#pragma once

#include <functional>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "engine/executor/parallel_load.h"
#include "engine/executor/ranks.h"
#include "engine/plan/memory_plan.h"
#include "engine/scheduler/scheduler.h"

namespace winnow {

// Holds the model on its ranks, and runs a scheduler's steps there. Only the engine's thread calls it.
class Executor {
 public:
  virtual ~Executor() = default;

  // Launches and finishes the steps that it can. Returns whether to call it again at once, and not only when the
  // scheduler gets a message or the executor asks. Throws if a rank has failed.
  virtual bool Advance(Scheduler& scheduler) = 0;
  // Waits until the devices are idle.
  virtual void Stop() = 0;
  // On which to run the thread that calls it. None if any will do.
  virtual std::span<const int> Cores() const { return {}; }
};

// What an executor is made from. The devices must outlive it.
struct Deployment {
  const EngineOptions& options;
  const Checkpoint& checkpoint;
  const MemoryPlan& plan;
  const Ranks& ranks;
  ParallelLoad& loading;

  // Of a stage that is numbered within this host.
  Device& FirstDeviceOf(int stage) const { return *ranks.devices[stage * options.tensor_parallel_size]; }
};

// These load the model and record the graphs. A single stage runs on the engine's own thread. Each stage of a pipeline
// has a thread of its own, from which it calls `wake` to ask for Advance.
std::unique_ptr<Executor> StartSingleStage(const Deployment& deployment);
std::unique_ptr<Executor> StartPipeline(const Deployment& deployment, std::function<void()> wake);

}  // namespace winnow
