#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "comm/cluster.h"
#include "device/device.h"

namespace winnow {

// Carries arrays from one rank's device to another's, in order. Each end is used by its own rank's thread, and takes
// its place in that device's stream. Both must name the same sizes, and may wait for the other.
class Link {
 public:
  virtual ~Link() = default;

  virtual void Send(std::span<const std::span<const std::byte>> arrays) = 0;
  virtual void Receive(std::span<const std::span<std::byte>> arrays) = 0;
  // Makes both ends throw Closed. Any thread may call it.
  virtual void Close() = 0;
};

// A link through pinned host memory, which needs no peer access and joins any two devices. A message holds up to
// `bytes`. The sender's stream must be empty when it is destroyed.
std::unique_ptr<Link> OpenHostLink(Device& sender, Device& receiver, size_t bytes);

// One end of a link between two hosts, of which the lower sends. The first is for CPUs, and takes the way of the
// cluster's messages: closing it ends the cluster. The second is for GPUs, and waits until the other end is open.
std::unique_ptr<Link> OpenClusterLink(Cluster& cluster, int peer, Device& device);
std::unique_ptr<Link> OpenNcclLink(Cluster& cluster, int peer, Device& device);

}  // namespace winnow
