#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace winnow::cpu {

// Runs loops on several threads, the caller's among them. Tasks are claimed, not dealt, so a loop never waits for a
// thread that is asleep or has lost its core, unless that thread is in the middle of a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(task, thread) for each task in [0, tasks). `cycles` is a rough cost of one task, by which small loops
  // stay on the caller's thread. The body must not throw.
  template <typename Body>
  void For(int tasks, int64_t cycles, const Body& body) {
    if (tasks < 2 || workers_.empty() || tasks * cycles < kCyclesWorthSharing) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    Share({tasks, &body,
           [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); }});
  }

 private:
  static constexpr int64_t kCyclesWorthSharing = 20'000;

  struct Loop {
    int tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task, int thread) = nullptr;
  };

  // Where threads wait for a change in the atomics below: spinning briefly, then asleep.
  class Signal {
   public:
    template <typename Predicate>
    void Await(const Predicate& ready);
    void Notify();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  void Share(const Loop& loop);
  void Drain(int thread);
  void Stop();

  Loop loop_;  // Read only by a thread that holds one of its tasks.
  int claim_divisor_;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unfinished_ = 0;
  Signal started_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

}  // namespace winnow::cpu
