#pragma once

#include <functional>
#include <memory>

#include "base/channel.h"

namespace winnow {

// Runs tasks in the order of their posting, on a fixed number of threads.
class TaskPool {
 public:
  explicit TaskPool(int threads);
  TaskPool(const TaskPool&) = delete;
  TaskPool& operator=(const TaskPool&) = delete;
  // Drops the tasks that have not begun, and does not wait for the others. So a task must own what it uses.
  ~TaskPool();

  // The task must not throw.
  void Post(std::function<void()> task);

 private:
  using Tasks = Channel<std::function<void()>>;
  std::shared_ptr<Tasks> tasks_ = std::make_shared<Tasks>();
};

}  // namespace winnow
