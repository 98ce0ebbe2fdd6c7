#include "engine/executor/calibration.h"

#include <future>
#include <map>

#include "base/log.h"

namespace winnow {

// The ranks of a stage work at the same time, and so are timed at the same time. For one request, stages take turns.
void CalibrateOffloading(const EngineOptions& options, const Ranks& ranks) {
  for (int first = 0; first < std::ssize(ranks.devices); first += options.tensor_parallel_size) {
    std::map<int, std::future<HostRates>> running;
    for (int rank = first; rank < first + options.tensor_parallel_size; ++rank) {
      ExpertOffload* offload = ranks.devices[rank]->offload();
      if (offload != nullptr) running[rank] = std::async(std::launch::async, &ExpertOffload::Calibrate, offload);
    }
    for (auto& [rank, measured] : running) {
      const HostRates rates = measured.get();
      LogInfo("{}{} CPU threads multiply offloaded experts at {:.1f} GB/s, while the bus brings {:.1f} GB/s",
              options.RankCount() > 1 ? fmt::format("Rank {}: ", options.FirstRank() + rank) : "",
              ranks.devices[rank]->offload()->Threads(), rates.cpu / 1e9, rates.bus / 1e9);
    }
  }
}

ExpertTraffic ExpertTrafficOf(const Ranks& ranks) {
  ExpertTraffic traffic;
  for (const auto& device : ranks.devices) {
    if (const ExpertOffload* offload = device->offload()) traffic += offload->Traffic();
  }
  return traffic;
}

}  // namespace winnow
