#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "text/grammar/helper.h"

namespace winnow::grammar {

// A fixed number of helpers, which any thread may share. Each has a process from its first use on.
class HelperPool {
 public:
  struct Slot {
    Slot(std::shared_ptr<const HelperSetup> setup, bool background) : helper(std::move(setup), background) {}

    std::mutex mutex;  // Guards the helper.
    Helper helper;
    std::atomic<int> users = 0;
  };

  // It counts as a use for as long as it lives.
  using Lease = std::shared_ptr<Slot>;

  HelperPool(int size, const std::shared_ptr<const HelperSetup>& setup, bool background) {
    for (int i = 0; i < size; ++i) slots_.push_back(std::make_shared<Slot>(setup, background));
  }

  // The first of those with the fewest users.
  Lease Take() {
    const std::scoped_lock lock(mutex_);
    const std::shared_ptr<Slot> slot =
        *std::ranges::min_element(slots_, {}, [](const auto& each) { return each->users.load(); });
    ++slot->users;
    return {slot.get(), [slot](Slot* /*same*/) { --slot->users; }};
  }

 private:
  std::mutex mutex_;
  std::deque<std::shared_ptr<Slot>> slots_;
};

}  // namespace winnow::grammar
