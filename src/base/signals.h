#pragma once

#include <csignal>

namespace winnow {

// For this thread. ZeroMQ's calls fail when a signal interrupts them.
inline void BlockSignals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace winnow
