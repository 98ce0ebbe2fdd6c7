#pragma once

#include <cstdint>
#include <thread>
#include <vector>

#include "base/channel.h"
#include "comm/publisher.h"
#include "engine/capacity.h"
#include "engine/scheduler/page_pool.h"

namespace winnow {

// Publishes what enters and leaves the prefix cache as vLLM's KV events, on a thread of its own.
class KvEventPublisher {
 public:
  // Its first event says that the cache is empty. `key` makes its blocks' hashes differ from other servers'.
  KvEventPublisher(const PublisherOptions& options, const Capacity& capacity, uint64_t key);
  ~KvEventPublisher() { batches_.Close(); }

  void Publish(std::vector<CacheEvent> events);

 private:
  Publisher publisher_;
  Channel<std::vector<CacheEvent>> batches_;
  std::jthread thread_;
};

}  // namespace winnow
