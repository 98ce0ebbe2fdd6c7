#include "engine/executor/parallel_load.h"

#include <algorithm>
#include <span>
#include <thread>
#include <utility>

#include "base/cancellation.h"

namespace winnow {

ParallelLoad::ParallelLoad(const EngineOptions& options, std::function<LoadProgress(int)> show)
    : group_size_(options.tensor_parallel_size), show_(std::move(show)), shares_(options.RankCount()) {}

void ParallelLoad::Run(int count, const std::function<void(int)>& load) {
  const auto guarded = [this](const auto& work) {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      changed_.notify_all();
    }
  };
  std::vector<std::jthread> threads;
  guarded([&] {
    for (int i = 0; i < count; ++i) threads.emplace_back([&, i] { guarded([&] { load(i); }); });
  });
  threads.clear();
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

LoadProgress ParallelLoad::ProgressOf(int rank) {
  return [this, rank, stage = std::span(shares_).subspan(rank - rank % group_size_, group_size_), show = show_(rank)](
             size_t done, size_t total) {
    show(done, total);
    const double whole = static_cast<double>(std::max<size_t>(total, 1));
    std::unique_lock lock(mutex_);
    shares_[rank] = static_cast<double>(done) / whole;
    changed_.notify_all();
    changed_.wait(lock, [&] { return failure_ || (shares_[rank] - std::ranges::min(stage)) * whole <= kMostLead; });
    if (failure_) throw Cancelled();
  };
}

}  // namespace winnow
