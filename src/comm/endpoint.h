#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "comm/cluster.h"

namespace winnow {

// A host's ZeroMQ socket: host 0's listens, and another's connects to it. With a key, the traffic is encrypted with
// CURVE, and only those who have the key get through. One thread uses it at a time, but any may call Wake.
class Endpoint {
 public:
  struct Message {
    std::string connection;  // Which one it came by, or is to go by. Empty except on host 0.
    std::string header;
    std::string body;
  };

  // Throws Error.
  explicit Endpoint(const ClusterOptions& options);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  // Waits a moment at most for what is still to be sent.
  ~Endpoint();

  // Until there may be a message, or Wake is called. Throws Error if host 0 does not let this host in.
  void Wait(std::chrono::milliseconds longest);
  void Wake();

  // These never wait. Send returns false if the connection has been lost.
  bool Send(const Message& message);
  std::optional<Message> Receive();

 private:
  class Sockets;
  std::unique_ptr<Sockets> sockets_;
};

}  // namespace winnow
