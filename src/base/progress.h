#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace winnow {

// Shows how far some parts have come, once they have taken a second. A terminal gets a bar, and any other log whole
// lines, less and less often. Any thread may call it.
class Progress {
 public:
  struct Part {
    size_t done;
    size_t size;
  };

  enum class Unit : uint8_t { kBytes, kCount };

  // `verb` starts each line: "Loaded".
  Progress(std::string verb, std::vector<Part> parts, Unit unit = Unit::kBytes);

  size_t Left() const;
  void Set(size_t part, size_t done);

 private:
  using Clock = std::chrono::steady_clock;

  mutable std::mutex mutex_;
  std::string verb_;
  std::vector<Part> parts_;
  Unit unit_;
  size_t size_ = 0;
  size_t done_ = 0;
  size_t done_at_start_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_line_ = start_ + std::chrono::seconds(1);
};

}  // namespace winnow
