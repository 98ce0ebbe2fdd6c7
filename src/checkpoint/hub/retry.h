#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <string_view>

#include "base/log.h"
#include "checkpoint/hub/http.h"

namespace winnow::hub {

// Throws Error as soon as `stop` is requested.
inline void Pause(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  if (stop.stop_requested()) throw Error("stopped");
}

// How often to try again after such an error.
using RetryPolicy = int (*)(const TransientError& error);

// About half a minute of pauses.
inline int Persist(const TransientError& /*error*/) { return 7; }

// Returns `attempt()`, which may throw TransientError. The pauses double from a quarter of a second.
template <typename Attempt>
auto Retry(std::string_view what, RetryPolicy retries, const std::stop_token& stop, const Attempt& attempt) {
  using std::chrono::milliseconds;
  constexpr milliseconds kLongestPause = std::chrono::minutes(6);  // The hub counts requests in windows of five.
  for (int failures = 0;; ++failures) {
    try {
      return attempt();
    } catch (const TransientError& error) {
      if (failures >= retries(error) || stop.stop_requested()) throw;
      const milliseconds asked = error.retry_after.value_or(std::chrono::seconds());
      const milliseconds pause = std::clamp(asked, milliseconds(250 << failures), kLongestPause);
      LogWarning("{}: {}. Trying again in {:g} s", what, error.what(), std::chrono::duration<double>(pause).count());
      Pause(pause, stop);
    }
  }
}

}  // namespace winnow::hub
