#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

namespace winnow {

// Notices work that makes no progress between Begin and End, and calls `on_stall` on a thread of its own, once.
class Watchdog {
 public:
  Watchdog(std::chrono::duration<double> timeout, std::function<void()> on_stall)
      : thread_([this, timeout, on_stall = std::move(on_stall)](const std::stop_token& stop) {
          if (AwaitStall(timeout / kTicks, stop)) on_stall();
        }) {}

  void Begin() {
    const std::scoped_lock lock(mutex_);
    ticks_ = 0;
  }

  // Gives work that has begun the whole timeout again.
  void Extend() {
    const std::scoped_lock lock(mutex_);
    if (ticks_ != kResting && ticks_ != kStalled) ticks_ = 0;
  }

  // False if it is too late: `on_stall` is or was running.
  bool End() {
    const std::scoped_lock lock(mutex_);
    if (ticks_ == kStalled) return false;
    ticks_ = kResting;
    return true;
  }

 private:
  // Counting ticks overlooks a time in which the whole process was suspended. The two more let a rank's own wait, with
  // the same timeout, end first and name the culprit.
  static constexpr int kTicks = 20;
  static constexpr int kStalled = kTicks + 2;
  static constexpr int kResting = -1;

  bool AwaitStall(std::chrono::duration<double> tick, const std::stop_token& stop) {
    std::condition_variable_any timer;
    for (std::unique_lock lock(mutex_); !stop.stop_requested();) {
      if (ticks_ != kResting) ++ticks_;
      if (ticks_ == kStalled) return true;
      timer.wait_for(lock, stop, tick, [] { return false; });
    }
    return false;
  }

  std::mutex mutex_;
  int ticks_ = kResting;
  std::jthread thread_;
};

}  // namespace winnow
