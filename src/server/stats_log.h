#pragma once

#include <chrono>

#include "engine/engine.h"
#include "server/metrics.h"

namespace winnow {

// vLLM's periodic lines of throughput, cache use and acceptance. An idle server says so once.
class StatsLog {
 public:
  StatsLog(const Engine& engine, std::chrono::duration<double> interval)
      : engine_(engine), interval_(interval), before_(engine.Stats()) {}

  // Logs if it is time to.
  void Tick();

 private:
  const Engine& engine_;
  std::chrono::duration<double> interval_;
  EngineStats before_;
  Clock::time_point since_ = Clock::now();
  bool was_idle_ = true;
};

}  // namespace winnow
