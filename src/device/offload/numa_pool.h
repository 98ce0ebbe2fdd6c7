#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "device/cpu/host.h"

namespace winnow::offload {

// Pinned threads that work for several GPUs at once. While any of those may ask for something, the threads poll.
class NumaPool {
 public:
  // One GPU's use of the pool. It runs one loop at a time, whose tasks each belong to a NUMA node.
  class Client {
   public:
    using Body = std::function<void(int node, int task)>;

    // Between tasks, threads call `poll`, at the same time, until the client is destroyed. It must not throw, nor may a
    // Body.
    Client(std::shared_ptr<NumaPool> pool, std::function<void()> poll);
    Client(const Client&) = delete;
    Client& operator=(const Client&) = delete;
    ~Client();

    const NumaPool& pool() const { return *pool_; }

    // The threads stay awake while the sum of these is positive.
    void Expect(int requests);

    // Starts tasks[n] tasks for each node n, and returns. The thread that finishes the last one calls `done`. With
    // `stealing`, a thread whose node has no tasks left takes another's.
    void Start(std::span<const int> tasks, Body body, std::function<void()> done, bool stealing = true);
    // The same, and waits.
    void Run(std::span<const int> tasks, Body body, bool stealing = true);

   private:
    friend class NumaPool;

    struct alignas(64) Queue {
      std::atomic<int> unclaimed = 0;  // It may pass zero.
      int tasks = 0;
    };

    // Returns whether there was anything to do.
    bool Drain(int node);

    std::shared_ptr<NumaPool> pool_;
    std::function<void()> poll_;
    std::vector<Queue> queues_;
    Body body_;
    std::function<void()> done_;
    std::atomic<bool> stealing_ = false;
    std::atomic<int> expected_ = 0;
    alignas(64) std::atomic<int> unfinished_ = 0;
  };

  explicit NumaPool(std::vector<cpu::ThreadPlace> places);

  // The one pool of this process with so many threads. See cpu::PlaceThreads.
  static std::shared_ptr<NumaPool> Shared(int threads);

  int threads() const { return static_cast<int>(places_.size()); }
  int nodes() const { return places_.back().node + 1; }

 private:
  // Threads read the list of clients without a lock, so they are stopped while it changes.
  void ChangeClients(const std::function<void()>& change);
  void Work(const cpu::ThreadPlace& place);
  bool IsNeeded() const;
  void Wake();

  const std::vector<cpu::ThreadPlace> places_;
  std::vector<Client*> clients_;
  std::mutex changing_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepers_ = 0;
  std::mutex sleeping_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace winnow::offload
