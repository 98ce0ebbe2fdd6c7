#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace winnow {

// Runs work on a user's schema or grammar, and throws Error if it takes too much time, memory or depth.
//
// XGrammar has no way to be stopped, yet takes hours over some grammars of a few kilobytes and gigabytes over others.
// But it allocates as it goes, and so `operator new` stops it by throwing. The work must therefore never allocate where
// it cannot throw, as the destructor of a Json does.
class Leash {
 public:
  // `patience` is for each run. Memory adds up over all of them.
  explicit Leash(std::chrono::seconds patience = std::chrono::seconds(20)) : patience_(patience) {}

  void Run(const std::function<void()>& work);
  // On a thread with enough stack to recurse, without allocating, once for each of `source_bytes`.
  void RunDeep(size_t source_bytes, const std::function<void()>& work);

  // For the allocator, during a run.
  void Check(size_t more_bytes) const;
  void Count(int64_t bytes) { held_bytes_ += bytes; }

 private:
  std::chrono::seconds patience_;
  int64_t held_bytes_ = 0;
  std::chrono::steady_clock::time_point deadline_;
  intptr_t stack_top_ = 0;
};

}  // namespace winnow
