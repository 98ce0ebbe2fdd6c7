#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/spec/draft_method.h"

namespace winnow {

// Drafts for one sequence by n-gram lookup: it finds an earlier place where the text ended as it does now, and guesses
// that it goes on as it did there. The longest match wins, counted up to the range's `max`. Among equals that is the
// place which it is already copying from, and then the latest.
class PromptLookup {
 public:
  PromptLookup(const NgramRange& range, std::span<const int32_t> text);

  void Append(std::span<const int32_t> tokens);
  // Lengthens `drafts`, which follow the text, to `count`. Without a match it leaves them as they are.
  void Extend(std::vector<int32_t>& drafts, int count);

 private:
  // Of the tokens before `end`, which must be at least the range's `min`.
  uint32_t Bucket(int end) const;
  // How many of the tokens before `end` equal the text's last ones.
  int MatchLength(int end) const;
  // Where the best match ends, or -1.
  int FindMatch() const;

  NgramRange range_;
  std::vector<int32_t> text_;
  // A hash table with chaining, from an n-gram to the positions that follow it. A chain ends with -1.
  std::vector<int32_t> latest_;   // [buckets]
  std::vector<int32_t> earlier_;  // [text]
  int distance_ = 0;              // From the last match to its copy.
};

}  // namespace winnow
