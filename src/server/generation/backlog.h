#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>

#include "base/error.h"

namespace winnow {

// Bounds the requests that are open, whether they run or wait. Each choice holds its own copy of its prompt, so even
// short requests with a large `n` could use up the host's memory.
class Backlog {
 public:
  static constexpr size_t kMaxChoices = size_t{1} << 14;
  static constexpr size_t kMaxPromptTokens = size_t{1} << 27;
  static constexpr size_t kMaxResultBytes = size_t{1} << 30;

  // One request's part, for as long as this lives.
  class Share {
   public:
    // Throws FieldError for `field` if it could never fit, and otherwise Overloaded if it does not now.
    Share(Backlog& backlog, size_t choices, size_t prompt_tokens, const char* field);
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share();

    Backlog& backlog() const { return backlog_; }
    // The engine has done with one, however long its client takes to read it. For one thread at a time.
    void EndChoice();

   private:
    Backlog& backlog_;
    size_t choices_;
    size_t prompt_tokens_;
  };

  std::atomic<size_t> result_bytes = 0;  // Of all update queues.

 private:
  std::mutex mutex_;
  size_t choices_ = 0;
  size_t prompt_tokens_ = 0;
};

}  // namespace winnow
