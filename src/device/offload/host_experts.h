#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "device/device.h"
#include "device/offload/layout.h"
#include "device/offload/numa_pool.h"
#include "device/offload/work_divider.h"

namespace winnow::offload {

// The CPU's side of one GPU's offloaded experts. It holds them, and answers the requests in that GPU's mailbox. A
// request that stays open for `timeout` is given up.
class HostExperts {
 public:
  // It commits all of their memory. Throws Error if the system refuses, or if this CPU cannot round as a GPU does.
  HostExperts(std::shared_ptr<NumaPool> pool, const OffloadSetup& setup, const PinnedLayout& pinned,
              std::span<const CacheSlots> caches, std::chrono::duration<double> timeout);

  int threads() const { return client_.pool().threads(); }
  const SlicedMatrix& matrix(int index) const { return matrices_[index].weights; }

  // The GPU has been given kernels that will post so many.
  void Expect(int requests) { client_.Expect(requests); }
  ExpertTraffic Traffic() const { return {.cache = cache_bytes_, .cpu = cpu_bytes_, .fetched = fetched_bytes_}; }

  // No request may be open during the rest, which return when they are done. See Device and BenchmarkSupport.
  void Write(const Matrix& matrix, int expert, const HostMatrix& source, Placement placement);
  void Randomize(const Matrix& matrix, float deviation, uint64_t key);
  void SetCosts(int index, const MissCosts& costs) { matrices_[index].divider.set_costs(costs); }
  // For timing: multiplies some experts by so many rows, at most kMaxPanelInputs, or with no rows only reads them.
  void Exercise(int index, int first_expert, int experts, int rows);

 private:
  struct Held {
    Buffer memory;
    SlicedMatrix weights;
    WorkDivider divider;
  };

  // Calls `body` for the panels of some experts, on threads of the nodes that hold them if `local`.
  void ForPanels(const SlicedMatrix& matrix, int first_expert, int experts,
                 const std::function<void(int expert, int panel)>& body, bool local = false);
  void Watch(const std::stop_token& stop, std::chrono::duration<double> timeout);
  void Poll();
  void Answer(uint32_t number);
  void Multiply(const Job& job, int panel) const;

  Mailbox& mailbox_;
  Operands operands_;
  std::vector<Held> matrices_;

  // Of the open request.
  std::vector<Job> jobs_;
  std::vector<std::vector<Job>> node_jobs_;
  std::vector<int> node_tasks_;
  std::atomic<int64_t> cache_bytes_ = 0;
  std::atomic<int64_t> cpu_bytes_ = 0;
  std::atomic<int64_t> fetched_bytes_ = 0;
  alignas(64) std::atomic<uint32_t> taken_ = 0;  // The number of the last request that a thread has begun to answer.

  // Last, since their threads use all the rest.
  NumaPool::Client client_;
  std::jthread watchdog_;
};

}  // namespace winnow::offload
