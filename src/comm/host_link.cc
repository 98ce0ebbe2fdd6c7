#include <array>

#include "base/channel.h"
#include "base/error.h"
#include "comm/link.h"

namespace winnow {
namespace {

// It is the receiver that waits for a message to be filled. The sender only queues the copy, and goes on to its next
// step.
class HostLink final : public Link {
 public:
  HostLink(Device& sender, Device& receiver, size_t bytes) : sender_(sender), receiver_(receiver), bytes_(bytes) {
    for (Message& message : messages_) {
      message = {sender.AllocatePinned(bytes), sender.CreateEvent()};
      empty_.Push(&message);
    }
  }

  void Send(std::span<const std::span<const std::byte>> arrays) override {
    Message* message = empty_.Pop();
    for (size_t used = 0; const auto array : arrays) {
      WINNOW_CHECK(used + array.size() <= bytes_);
      if (!array.empty()) sender_.Download(message->memory.get() + used, array.data(), array.size());
      used += array.size();
    }
    message->filled->Record();
    sent_.Push(message);
  }

  void Receive(std::span<const std::span<std::byte>> arrays) override {
    Message* message = sent_.Pop();
    message->filled->Wait();
    for (size_t used = 0; const auto array : arrays) {
      if (!array.empty()) receiver_.Upload(array.data(), message->memory.get() + used, array.size());
      used += array.size();
    }
    empty_.Push(message);
  }

  void Close() override {
    empty_.Close();
    sent_.Close();
  }

 private:
  struct Message {
    Buffer memory{nullptr, nullptr};
    std::unique_ptr<Event> filled;
  };

  Device& sender_;
  Device& receiver_;
  size_t bytes_;
  std::array<Message, 2> messages_;  // One is filled while the other is read.
  Channel<Message*> empty_;
  Channel<Message*> sent_;
};

}  // namespace

std::unique_ptr<Link> OpenHostLink(Device& sender, Device& receiver, size_t bytes) {
  return std::make_unique<HostLink>(sender, receiver, bytes);
}

}  // namespace winnow
