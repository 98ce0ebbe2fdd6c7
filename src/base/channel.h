#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>

namespace winnow {

// Thrown at a thread that uses a channel or a link after it was closed.
struct Closed : std::exception {
  const char* what() const noexcept override { return "a rank has stopped"; }
};

// A queue of messages between threads.
template <typename T>
class Channel {
 public:
  void Push(T message) {
    {
      const std::scoped_lock lock(mutex_);
      messages_.push_back(std::move(message));
    }
    changed_.notify_one();
  }

  // Waits for a message. Throws Closed, even if some are left.
  T Pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !messages_.empty(); });
    if (closed_) throw Closed();
    T message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

  // Does not wait.
  std::deque<T> PopAll() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(messages_, {});
  }

  void Close() {
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> messages_;
  bool closed_ = false;
};

}  // namespace winnow
