#pragma once

#include <chrono>
#include <cstdint>

#include "base/error.h"

namespace winnow {

// Stops work on a user's schema or grammar. XGrammar has no way to be stopped, yet takes hours over some of a few
// kilobytes, and recurses through references until the stack overflows. But it allocates as it goes: so while a leash
// lives, this thread's `operator new` throws Error once the time is up or the stack is nearly full.
//
// Nothing under it may allocate where it cannot throw, as the destructor of a Json does.
class Leash {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kPatience{20};

  explicit Leash(Clock::time_point deadline = Clock::now() + kPatience);
  Leash(const Leash&) = delete;
  Leash& operator=(const Leash&) = delete;
  ~Leash();

  void Check() const;

 private:
  Clock::time_point deadline_;
  uintptr_t stack_floor_;
  // Made ahead, since making one allocates.
  Error too_slow_{"it takes over {} s to work through", kPatience.count()};
  Error too_deep_{"its rules or references are nested too deep"};
};

}  // namespace winnow
