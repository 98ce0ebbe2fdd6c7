#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "engine/options.h"
#include "model/loading.h"

namespace winnow {

// Lets this host's ranks load their weights at the same time. The first error stops them all.
// The ranks of a stage read slices of the same tensors, so they are kept abreast: one that fell far behind would find
// those gone from the page cache, and read them from the disk again.
class ParallelLoad {
 public:
  static constexpr size_t kMostLead = size_t{256} << 20;  // Of a rank's own bytes.

  // Ranks are numbered among all hosts'.
  ParallelLoad(const EngineOptions& options, std::function<LoadProgress(int rank)> show);

  // Calls load(0), load(1)... each on a thread of its own, and throws the first error. Calls may be nested.
  void Run(int count, const std::function<void(int)>& load);
  // For that rank's LoadWeights.
  LoadProgress ProgressOf(int rank);

 private:
  int group_size_;
  std::function<LoadProgress(int)> show_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<double> shares_;  // That each rank has loaded.
  std::exception_ptr failure_;
};

}  // namespace winnow
