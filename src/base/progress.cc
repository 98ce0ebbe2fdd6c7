#include "base/progress.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/log.h"
#include "base/units.h"

namespace winnow {
namespace {

constexpr std::chrono::milliseconds kLongestSilence{10000};
constexpr std::chrono::milliseconds kBarPeriod{100};
constexpr size_t kBarWidth = 12;  // With its text, it fits in 80 columns.

std::string Duration(double seconds) {
  return seconds < 120 ? fmt::format("{:.0f} s", seconds) : fmt::format("{:.0f} min", seconds / 60);
}

}  // namespace

Progress::Progress(std::string verb, std::vector<Part> parts, Unit unit)
    : verb_(std::move(verb)), parts_(std::move(parts)), unit_(unit) {
  for (const Part& part : parts_) {
    size_ += part.size;
    done_ += part.done;
  }
  done_at_start_ = done_;
}

size_t Progress::Left() const {
  const std::lock_guard lock(mutex_);
  return size_ - done_;
}

void Progress::Set(size_t part, size_t done) {
  const std::lock_guard lock(mutex_);
  done_ = done_ - std::exchange(parts_[part].done, done) + done;
  done_at_start_ = std::min(done_at_start_, done_);  // A file may have to start again.
  const Clock::time_point now = Clock::now();
  if (done_ == done_at_start_) start_ = now;  // Set-up is no part of the rate.
  const bool as_bar = LogIsTerminal();
  if (as_bar && done_ == size_) return ShowStatus("");
  if (now < next_line_ || done_ == done_at_start_) return;
  next_line_ = now + std::min<Clock::duration>(now - start_, as_bar ? kBarPeriod : kLongestSilence);

  const double rate = static_cast<double>(done_ - done_at_start_) / std::chrono::duration<double>(now - start_).count();
  const auto amount = [&](size_t size) { return unit_ == Unit::kBytes ? Bytes(size) : std::to_string(size); };
  const std::string speed = unit_ == Unit::kBytes ? Bytes(static_cast<size_t>(rate)) : fmt::format("{:.2f}", rate);
  const std::string line = fmt::format("{} {} of {} ({}%) at {}/s, {} left", verb_, amount(done_), amount(size_),
                                       100 * done_ / size_, speed, Duration(static_cast<double>(size_ - done_) / rate));
  if (as_bar) {
    ShowStatus(fmt::format("[{:<{}}] {}", std::string(kBarWidth * done_ / size_, '#'), kBarWidth, line));
  } else {
    LogInfo("{}", line);
  }
}

}  // namespace winnow
