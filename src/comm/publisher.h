#pragma once

#include <memory>
#include <optional>
#include <string>

namespace winnow {

// As in vLLM's --kv-events-config.
struct PublisherOptions {
  // It listens there if the address has a * or is IPv6, IPC or in-process, or if `listens` is set. Otherwise it
  // connects.
  std::string endpoint;
  bool listens = false;
  std::optional<std::string> replay_endpoint;
  int buffer_steps = 10'000;  // Messages that are kept for replay.
  int hwm = 100'000;          // Those that wait for a slow subscriber, before more are dropped.
  std::string topic;
};

// Sends numbered messages to subscribers over ZeroMQ, in vLLM's framing, and repeats recent ones to those who ask.
class Publisher {
 public:
  // Throws Error if an endpoint cannot be used.
  explicit Publisher(const PublisherOptions& options);
  ~Publisher();

  // One thread calls it at a time, with signals blocked. It never waits for a subscriber.
  void Send(std::string payload);

 private:
  class Sockets;
  std::unique_ptr<Sockets> sockets_;
};

}  // namespace winnow
