#pragma once

#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>

#include "engine/request.h"
#include "server/generation/backlog.h"
#include "server/metrics.h"

namespace winnow {

// Where the engine's thread leaves one request's updates. It counts the memory of those that the client has yet to get,
// and fails the request past a limit. Any thread may call any method.
class UpdateQueue {
 public:
  static constexpr size_t kMaxBytes = size_t{256} << 20;

  struct Item {
    size_t choice;
    Update update;
    Clock::time_point when;
  };

  // If the results `are_kept` until the end, they count until then. Otherwise they count until they are taken.
  UpdateQueue(Backlog::Share& share, bool are_kept, std::function<void()> wake);

  void Put(size_t choice, Update update);
  void Wake();
  // Throws FieldError or Overloaded once the limit has been passed.
  std::optional<Item> Take();
  // From then on it keeps nothing, and wakes nobody.
  void Close();

 private:
  void Count(int64_t bytes);

  Backlog::Share& share_;  // Until it is closed.
  Backlog& backlog_;
  bool are_kept_;

  std::mutex mutex_;
  std::function<void()> wake_;
  std::deque<Item> items_;
  size_t bytes_ = 0;
  std::exception_ptr failure_;
};

}  // namespace winnow
