#include "comm/link.h"

#include <gtest/gtest.h>

#include <array>
#include <future>
#include <vector>

#include "base/channel.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

constexpr size_t kBytes = 1000;

class HostLink : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(HostLink);

// The sender overwrites its memory as soon as each Send returns, and runs ahead as far as the link lets it.
TEST_P(HostLink, DeliversEveryMessageInOrder) {
  constexpr uint8_t kMessages = 20;
  const auto sender = OpenDevice({.kind = GetParam(), .threads = 1});
  const auto receiver = OpenDevice({.kind = GetParam(), .threads = 1});
  const auto link = OpenHostLink(*sender, *receiver, kBytes);
  const Buffer from = sender->Allocate(kBytes);
  const Buffer to = receiver->Allocate(kBytes);

  auto sending = std::async(std::launch::async, [&] {
    const std::span<const std::byte> all(from.get(), kBytes);
    for (uint8_t i = 0; i < kMessages; ++i) {
      sender->Fill(from.get(), i, i);
      sender->Fill(from.get() + i, 100 + i, kBytes - i);
      link->Send(std::array{all.first(i), all.subspan(i)});
    }
    sender->Synchronize();
  });
  const std::span all(to.get(), kBytes);
  for (uint8_t i = 0; i < kMessages; ++i) {
    link->Receive(std::array{all.last(i), all.first(kBytes - i)});
    std::vector<uint8_t> arrived(kBytes);
    receiver->Download(arrived.data(), to.get(), kBytes);
    receiver->Synchronize();
    std::vector<uint8_t> expected(kBytes - i, 100 + i);
    expected.resize(kBytes, i);
    EXPECT_EQ(arrived, expected);
  }
  sending.get();
}

TEST_P(HostLink, ClosingFreesAWaitingReceiver) {
  const auto device = OpenDevice({.kind = GetParam(), .threads = 1});
  const auto link = OpenHostLink(*device, *device, kBytes);
  auto receiving = std::async(std::launch::async, [&] { link->Receive({}); });
  link->Close();
  EXPECT_THROW(receiving.get(), Closed);
  EXPECT_THROW(link->Send({}), Closed);
}

}  // namespace
}  // namespace winnow::test
