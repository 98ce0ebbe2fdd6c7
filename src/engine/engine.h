#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/device.h"
#include "engine/executor/ranks.h"
#include "engine/options.h"
#include "engine/plan/memory_plan.h"
#include "engine/request.h"
#include "engine/stats.h"

namespace winnow {

// What was settled at start-up.
struct EngineInfo {
  std::string device_name;
  int vocabulary = 0;
  std::vector<int32_t> eos_token_ids;
  int max_model_len = 0;
  int max_logprobs = 0;
  int num_speculative_tokens = 0;
  std::vector<double> synthetic_rates;
  int cache_pages = 0;
  int page_tokens = kPageTokens;
  int host_pages = 0;
  bool prefix_caching = false;
  SchedulingPolicy policy = SchedulingPolicy::kFcfs;
  bool offloads = false;  // Some experts are in host memory.
  std::vector<RankPlan> ranks;
};

// Generates tokens for many requests at once, on a thread of its own. Any thread may call any method.
// Each host of a cluster has an engine, but only host 0's takes requests. The others just run their stages.
class Engine {
 public:
  // Plans memory, loads the model, records the graphs and warms GPUs up. Throws Error if the options or the model
  // cannot be served.
  explicit Engine(const EngineOptions& options);
  // The same on devices that are already open, in place of those that the options name.
  Engine(const EngineOptions& options, Ranks ranks);
  Engine(const EngineOptions& options, std::unique_ptr<Device> device);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Cancels the open requests. No callback runs after it returns.
  ~Engine();

  const EngineInfo& info() const;

  // Throws FieldError if the request cannot be served. Fields are named as in the completions API.
  void Validate(const Request& request) const;
  // Validates and queues a request, which will then get exactly one update with a finish reason.
  // Throws Error if the engine is dead.
  RequestId Submit(Request request, UpdateCallback on_update);
  // Ends a request with kCancelled, unless it has ended or does so first.
  void Cancel(RequestId id);

  EngineStats Stats() const;
  // Why the engine is dead, if it is. A device that fails, or a pipeline that stalls, ends every open request with
  // kError.
  std::optional<std::string> Failure() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace winnow
