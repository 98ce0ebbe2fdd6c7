#pragma once

#include <cstddef>
#include <cstdint>

// How the GPUs of a group pass data with no fence, as in NCCL's low-latency (LL) protocol. A thread writes a packet
// into each peer's LL buffer, and polls its own for theirs. A packet carries the thread's epoch, which counts its
// exchanges, so its arrival shows in the data itself.
//
// Two epochs' packets are kept. That is enough: a thread cannot start epoch n + 2 before every peer has started n + 1,
// and so has read n.
namespace winnow {

inline constexpr int kLlLanes = 32768;      // Threads that exchange packets at once.
inline constexpr size_t kPacketBytes = 16;  // Two words, each followed by the epoch.

// It holds [2 epochs, senders, kLlLanes] packets.
constexpr size_t LlBufferBytes(int ranks) { return 2 * kPacketBytes * ranks * kLlLanes; }

// In host memory, and read only by a thread that has waited long.
struct Watch {
  static constexpr int32_t kWaiting = -1;
  static constexpr int32_t kAborted = -2;

  int64_t now_ns;  // From a StallTimer. The GPU's own clock runs on while the host, and so a peer, is suspended.
  int64_t timeout_ns;
  int32_t state;  // One of those, or the rank that did not answer.
};

}  // namespace winnow
