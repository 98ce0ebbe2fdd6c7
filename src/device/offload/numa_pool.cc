#include "device/offload/numa_pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <map>
#include <numeric>
#include <system_error>
#include <utility>

#include "base/affinity.h"
#include "base/error.h"

namespace winnow::offload {
namespace {

constexpr std::chrono::milliseconds kLingerTime{1};  // It bridges the gap between two steps.
constexpr int kPollsBeforeYield = 64;

}  // namespace

NumaPool::Client::Client(std::shared_ptr<NumaPool> pool, std::function<void()> poll)
    : pool_(std::move(pool)), poll_(std::move(poll)), queues_(pool_->nodes()) {
  try {
    pool_->ChangeClients([this] { pool_->clients_.push_back(this); });
  } catch (const std::system_error& error) {
    pool_->ChangeClients([this] { std::erase(pool_->clients_, this); });
    throw Error("cannot start {} threads for offloaded experts: {}. See --threads", pool_->threads(), error.what());
  }
}

NumaPool::Client::~Client() {
  pool_->ChangeClients([this] { std::erase(pool_->clients_, this); });
}

void NumaPool::Client::Expect(int requests) {
  expected_ += requests;
  if (requests > 0) pool_->Wake();
}

void NumaPool::Client::Start(std::span<const int> tasks, Body body, std::function<void()> done, bool stealing) {
  const int total = std::accumulate(tasks.begin(), tasks.end(), 0);
  if (total == 0) return done();
  body_ = std::move(body);
  done_ = std::move(done);
  stealing_ = stealing;
  unfinished_ = total;
  // Once the last task is out, the loop may end and another begin.
  for (int node = 0, left = total; left > 0; ++node) {
    const int count = tasks[node];
    left -= count;
    queues_[node].tasks = count;
    queues_[node].unclaimed = count;
  }
}

void NumaPool::Client::Run(std::span<const int> tasks, Body body, bool stealing) {
  const auto finished = std::make_shared<std::promise<void>>();
  const std::future<void> future = finished->get_future();
  Expect(1);
  Start(tasks, std::move(body), [finished] { finished->set_value(); }, stealing);
  future.wait();
  Expect(-1);
}

bool NumaPool::Client::Drain(int node) {
  const auto nodes = static_cast<int>(queues_.size());
  int finished = 0;
  for (int i = 0; i < nodes; ++i) {
    const int owner = (node + i) % nodes;
    Queue& queue = queues_[owner];
    while (queue.unclaimed > 0 && (i == 0 || stealing_)) {
      const int left = queue.unclaimed--;
      if (left <= 0) break;
      body_(owner, queue.tasks - left);
      ++finished;
      for (const Client* client : pool_->clients_) client->poll_();  // Another GPU may be waiting for its work.
    }
  }
  // Once `done` has told of the end, the next loop may replace it.
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) std::exchange(done_, {})();
  return finished > 0;
}

NumaPool::NumaPool(std::vector<cpu::ThreadPlace> places) : places_(std::move(places)) {}

std::shared_ptr<NumaPool> NumaPool::Shared(int threads) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<NumaPool>> pools;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<NumaPool> pool = pools[threads].lock();
  if (pool == nullptr) pools[threads] = pool = std::make_shared<NumaPool>(cpu::PlaceThreads(threads, ProcessCores()));
  return pool;
}

void NumaPool::ChangeClients(const std::function<void()>& change) {
  const std::scoped_lock lock(changing_);
  stopping_ = true;
  Wake();
  for (std::thread& worker : std::exchange(workers_, {})) worker.join();
  stopping_ = false;
  change();
  if (clients_.empty()) return;
  for (const cpu::ThreadPlace& place : places_) workers_.emplace_back([this, &place] { Work(place); });
}

void NumaPool::Work(const cpu::ThreadPlace& place) {
  const ScopedAffinity affinity(place.cores);
  auto needed = std::chrono::steady_clock::now();
  while (!stopping_) {
    for (int idle = 0; idle < kPollsBeforeYield && !stopping_; ++idle) {
      for (Client* client : clients_) {
        client->poll_();
        if (client->Drain(place.node)) idle = 0;
      }
      hwy::Pause();
    }
    std::this_thread::yield();
    if (IsNeeded()) {
      needed = std::chrono::steady_clock::now();
    } else if (std::chrono::steady_clock::now() - needed > kLingerTime) {
      std::unique_lock lock(sleeping_);
      ++sleepers_;
      wake_.wait(lock, [this] { return stopping_ || IsNeeded(); });
      --sleepers_;
      needed = std::chrono::steady_clock::now();
    }
  }
}

bool NumaPool::IsNeeded() const {
  return std::ranges::any_of(clients_, [](const Client* client) { return client->expected_ > 0; });
}

void NumaPool::Wake() {
  if (sleepers_ == 0) return;
  // Passing through the mutex ensures that no sleeper is between its test and its sleep.
  sleeping_.lock();
  sleeping_.unlock();
  wake_.notify_all();
}

}  // namespace winnow::offload
