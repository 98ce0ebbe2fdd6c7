#include <array>
#include <atomic>
#include <string>

#include "base/channel.h"
#include "base/error.h"
#include "comm/cluster.h"
#include "comm/cuda/nccl.h"
#include "comm/link.h"
#include "comm/wire.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/stream.h"

namespace winnow {
namespace {

using cuda::Nccl;

// A communicator of two, in which the sender is rank 0.
class NcclLink final : public Link {
 public:
  NcclLink(Device& device, const Nccl::Id& id, bool sends)
      : device_(device), arrived_(device.CreateEvent()), nccl_(id, 2, sends ? 0 : 1) {}

  void Send(std::span<const std::span<const std::byte>> arrays) override {
    for (const auto array : arrays) {
      if (!array.empty()) nccl_.Send(array, 1, Stream());
    }
    if (closed_) throw Closed();
  }

  // It waits, so that what the stage times is its own work, and so that it never reads what an abort has left.
  void Receive(std::span<const std::span<std::byte>> arrays) override {
    for (const auto array : arrays) {
      if (!array.empty()) nccl_.Receive(array, 0, Stream());
    }
    arrived_->Record();
    arrived_->Wait();
    if (closed_) throw Closed();
  }

  void Close() override {
    closed_ = true;
    nccl_.Abort();
  }

 private:
  cudaStream_t Stream() {
    cuda::Stream& stream = cuda::SelectStream(device_);
    stream.Fence();
    return stream.handle();
  }

  Device& device_;
  std::unique_ptr<Event> arrived_;
  Nccl nccl_;
  std::atomic<bool> closed_ = false;
};

// NCCL connects, and allocates its buffers, at the first message.
void Rehearse(Link& link, Device& device, bool sends) {
  constexpr size_t kBytes = size_t{1} << 20;
  std::string expected(kBytes, '\0');
  for (size_t i = 0; i < kBytes; ++i) expected[i] = static_cast<char>(i % 251);
  const Buffer memory = device.Allocate(kBytes);
  std::string held = sends ? expected : std::string(kBytes, '\0');
  device.Upload(memory.get(), held.data(), kBytes);
  if (sends) {
    link.Send(std::array{std::span<const std::byte>(memory.get(), kBytes)});
  } else {
    link.Receive(std::array{std::span(memory.get(), kBytes)});
  }
  device.Download(held.data(), memory.get(), kBytes);
  device.Synchronize();
  if (held != expected) throw Error("a test message was damaged on its way through NCCL");
}

}  // namespace

std::unique_ptr<Link> OpenNcclLink(Cluster& cluster, int peer, Device& device) {
  const bool sends = cluster.host() < peer;
  cuda::SelectStream(device);
  const auto id = sends ? Nccl::NewId() : Decode<Nccl::Id>(cluster.Receive(peer, Topic::kSetup));
  if (sends) cluster.Send(peer, Topic::kSetup, Encode(id));
  auto link = std::make_unique<NcclLink>(device, id, sends);
  Rehearse(*link, device, sends);
  return link;
}

}  // namespace winnow
