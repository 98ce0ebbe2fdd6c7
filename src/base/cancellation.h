#pragma once

#include <stdexcept>
#include <stop_token>

namespace winnow {

// Not an Error, so that no handler takes it for a fault of the input.
class Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("The request was cancelled") {}
};

// While it lives, long work on this thread ends soon after a stop is requested. The loops that can be long lie deep in
// parsers and tokenizers, which have no other use for a token.
class CancellationScope {
 public:
  explicit CancellationScope(const std::stop_token& stop) { current = &stop; }
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope() { current = nullptr; }

  // It costs two loads, so an inner loop may call it.
  static void Check() {
    if (current != nullptr && current->stop_requested()) throw Cancelled();
  }

 private:
  static inline thread_local constinit const std::stop_token* current = nullptr;
};

}  // namespace winnow
