#pragma once

#include <algorithm>
#include <chrono>

namespace winnow {

// Times a wait for something that may never come: a step, a rank, a host or a client. Time in which this process did
// not run, as under SIGSTOP or while its VM migrates, does not count, since the awaited could not be heard from either.
// It tells such time by a gap between two readings, so its owner must read it about every kPollPeriod.
class StallTimer {
 public:
  using Duration = std::chrono::duration<double>;
  using Clock = std::chrono::steady_clock::time_point (*)();

  static constexpr std::chrono::milliseconds kPollPeriod{50};

  StallTimer() = default;
  explicit StallTimer(Clock clock) : clock_(clock) {}

  Duration Elapsed() {
    constexpr Duration kLongestGap = 5 * kPollPeriod;
    const auto now = clock_();
    elapsed_ += std::min<Duration>(now - last_reading_, kLongestGap);
    last_reading_ = now;
    return elapsed_;
  }

 private:
  Clock clock_ = std::chrono::steady_clock::now;
  std::chrono::steady_clock::time_point last_reading_ = clock_();
  Duration elapsed_{};
};

}  // namespace winnow
