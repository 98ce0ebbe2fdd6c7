#include "base/task_pool.h"

#include <thread>
#include <utility>

namespace winnow {

TaskPool::TaskPool(int threads) {
  for (int i = 0; i < threads; ++i) {
    std::thread([tasks = tasks_] {
      try {
        for (;;) tasks->Pop()();
      } catch (const Closed&) {
        return;
      }
    }).detach();
  }
}

TaskPool::~TaskPool() { tasks_->Close(); }

void TaskPool::Post(std::function<void()> task) { tasks_->Push(std::move(task)); }

}  // namespace winnow
