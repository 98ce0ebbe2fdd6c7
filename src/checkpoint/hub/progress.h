#pragma once

#include <chrono>
#include <cstddef>
#include <mutex>
#include <vector>

namespace winnow::hub {

// Logs how far a set of files has come: after a second, then less often. It writes whole lines, since a server's log
// is seldom a terminal. Any thread may call it.
class Progress {
 public:
  struct Part {
    size_t done;  // Bytes.
    size_t size;
  };

  explicit Progress(std::vector<Part> parts);

  size_t Left() const;
  void Set(size_t part, size_t done);

 private:
  using Clock = std::chrono::steady_clock;

  mutable std::mutex mutex_;
  std::vector<Part> parts_;
  size_t size_ = 0;
  size_t done_ = 0;
  size_t done_at_start_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_line_ = start_ + std::chrono::seconds(1);
};

}  // namespace winnow::hub
