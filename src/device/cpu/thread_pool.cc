#include "device/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/error.h"

namespace winnow::cpu {

// Long enough to bridge the serial work between two loops of a step.
constexpr std::chrono::microseconds kSpinTime{50};

template <typename Predicate>
void ThreadPool::Signal::Await(const Predicate& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return;
      hwy::Pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::Notify() {
  if (sleepers_ == 0) return;
  // Passing through the mutex ensures that no sleeper is between its test and its sleep.
  mutex_.lock();
  mutex_.unlock();
  wake_.notify_all();
}

ThreadPool::ThreadPool(int threads) : claim_divisor_(4 * threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (!stopping_) {
          started_.Await([this] { return unclaimed_ > 0 || stopping_; });
          Drain(thread);
        }
      });
    }
  } catch (const std::system_error& error) {
    Stop();
    throw Error("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  stopping_ = true;
  started_.Notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Share(const Loop& loop) {
  loop_ = loop;
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  started_.Notify();
  Drain(0);
  finished_.Await([this] { return unfinished_ == 0; });
}

// Claims shrink as the loop runs out, so that the threads finish together.
void ThreadPool::Drain(int thread) {
  int left = unclaimed_;
  while (left > 0) {
    const int claim = std::max(1, left / claim_divisor_);
    if (!unclaimed_.compare_exchange_weak(left, left - claim)) continue;
    const int first = loop_.tasks - left;
    for (int task = first; task < first + claim; ++task) loop_.call(loop_.body, task, thread);
    if (unfinished_.fetch_sub(claim) == claim) finished_.Notify();
    left = unclaimed_;
  }
}

}  // namespace winnow::cpu
