#include "base/task_pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace winnow {

struct TaskPool::Queue {
  // Null once the pool is gone.
  std::function<void()> Take() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [this] { return closed || !tasks.empty(); });
    if (closed) return nullptr;
    std::function<void()> task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  bool closed = false;
};

TaskPool::TaskPool(int threads) : queue_(std::make_shared<Queue>()) {
  for (int i = 0; i < threads; ++i) {
    std::thread([queue = queue_] {
      while (const std::function<void()> task = queue->Take()) task();
    }).detach();
  }
}

TaskPool::~TaskPool() {
  const std::scoped_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_all();
}

void TaskPool::Post(std::function<void()> task) {
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->tasks.push_back(std::move(task));
  }
  queue_->changed.notify_one();
}

}  // namespace winnow
