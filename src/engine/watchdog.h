#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>

#include "base/stall_timer.h"

namespace winnow {

// Notices work that makes no progress between Begin and End, and calls `on_stall` on a thread of its own, once.
class Watchdog {
 public:
  Watchdog(StallTimer::Duration timeout, StallTimer::Clock clock, std::function<void()> on_stall)
      : clock_(clock), thread_([this, timeout, on_stall = std::move(on_stall)](const std::stop_token& stop) {
          if (AwaitStall(timeout + kGrace, stop)) on_stall();
        }) {}

  void Begin() {
    const std::scoped_lock lock(mutex_);
    timer_.emplace(clock_);
  }

  // Gives work that has begun the whole timeout again.
  void Extend() {
    const std::scoped_lock lock(mutex_);
    if (timer_) timer_.emplace(clock_);
  }

  // False if it is too late: `on_stall` is or was running.
  bool End() {
    const std::scoped_lock lock(mutex_);
    timer_.reset();
    return !stalled_;
  }

 private:
  // It lets a wait for a rank or a host, with the same timeout, end first and name the culprit.
  static constexpr auto kGrace = 10 * StallTimer::kPollPeriod;

  bool AwaitStall(StallTimer::Duration timeout, const std::stop_token& stop) {
    std::condition_variable_any sleeper;
    for (std::unique_lock lock(mutex_); !stop.stop_requested();) {
      stalled_ = timer_ && timer_->Elapsed() > timeout;
      if (stalled_) return true;
      sleeper.wait_for(lock, stop, StallTimer::kPollPeriod, [] { return false; });
    }
    return false;
  }

  const StallTimer::Clock clock_;
  std::mutex mutex_;
  std::optional<StallTimer> timer_;
  bool stalled_ = false;
  std::jthread thread_;
};

}  // namespace winnow
