#pragma once

#include <span>
#include <string>

namespace winnow::test {

// How far a sequence's logprobs lie from a reference's. The mean would hide a mistake that touches few tokens, and the
// worst token is chance: where two keys or experts nearly tie, rounding alone picks the other.
struct LogprobError {
  double mean = 0;
  double tail = 0;  // The 95th percentile.

  bool IsWithin(const LogprobError& limit) const { return mean <= limit.mean && tail <= limit.tail; }
  std::string Text() const;
};

// Infinite if either holds a NaN.
LogprobError CompareLogprobs(std::span<const float> actual, std::span<const float> expected);

// What the bundled model and its relatives may differ by from float32. docs/internals/tiny-model.md gives the reasons,
// and tests/logprobs.py has the same numbers.
inline constexpr LogprobError kTargetLimit{0.10, 0.5};
inline constexpr LogprobError kDraftLimit{0.15, 0.75};
inline constexpr LogprobError kFp8TargetLimit{0.15, 0.75};
inline constexpr LogprobError kFp8DraftLimit{0.30, 1.5};

}  // namespace winnow::test
