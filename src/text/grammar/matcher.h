#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "base/task_pool.h"
#include "text/grammar/compiler.h"
#include "text/grammar/helper_pool.h"

namespace winnow::grammar {

// The helpers that follow replies through their grammars. A request whose masks prove slow moves to the slow ones.
struct MatcherHelpers {
  explicit MatcherHelpers(const std::shared_ptr<const HelperSetup>& setup);

  HelperPool quick;
  HelperPool slow;
  TaskPool cleaner{1};  // A matcher may end on a thread that must not wait for its helper.
  std::atomic<uint64_t> last_matcher = 0;
};

// What the choices of one request share.
struct RequestGrammar {
  std::shared_ptr<MatcherHelpers> helpers;
  std::shared_ptr<const CompiledGrammar> compiled;
  std::atomic<int64_t> excess_ns = 0;  // What its latest masks have cost beyond the usual.
  std::atomic<bool> is_slow = false;
};

// Follows one reply through a grammar. Its state follows from the tokens, so any helper can rebuild it.
class Matcher {
 public:
  explicit Matcher(std::shared_ptr<RequestGrammar> grammar);
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher();

  // Writes a bit for each token: whether it may follow `output` and then `drafts`. EOS may wherever the text is whole.
  // `output` only ever grows, and every token must have been allowed. If it must be `quick` and cannot be, it returns
  // false instead. Throws Error.
  bool Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, bool quick, std::span<uint32_t> mask);

 private:
  Helper::Result Ask(std::span<const int32_t> output, std::span<const int32_t> drafts, bool quick);
  void Account(std::chrono::nanoseconds cost);
  void Leave();

  std::shared_ptr<RequestGrammar> grammar_;
  uint64_t id_ = 0;
  HelperPool::Lease slot_;  // From the second token on.
  bool slot_is_quick_ = false;
  uint64_t generation_ = 0;  // Of the helper that has...
  size_t accepted_ = 0;      // ...so much of the output.
};

}  // namespace winnow::grammar
