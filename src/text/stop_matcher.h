#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/shared.h"

namespace winnow {

// Ready to be searched for. Copies share them.
class StopStrings {
 public:
  StopStrings() = default;
  // Throws Error if one is empty.
  explicit StopStrings(std::vector<std::string> stops);

 private:
  friend class StopMatcher;

  // For a Knuth-Morris-Pratt search.
  struct Stop {
    explicit Stop(std::string its_text);
    // From how many of its first bytes a stream ends in, to how many it does after `byte`.
    uint32_t Advance(uint32_t matched, char byte) const;

    std::string text;
    std::vector<uint32_t> borders;  // [i]: the longest proper prefix of text[0..i] that is also its suffix.
  };

  Shared<std::vector<Stop>> stops_;  // Longest first.
};

// Cuts a stream of text at its first stop string: the one that ends first, and of those the longest. So the result
// does not depend on how the text was divided. Push one token's text at a time and look at match() after each, to
// learn which token of an accepted draft is the last.
class StopMatcher {
 public:
  // With no stop strings, all text passes straight through.
  StopMatcher(const StopStrings& stops, bool include_stop_in_output);

  // The text that can be shown now; what may be the start of a stop string is held back. Whole characters in give
  // whole characters out. After a match, nothing more is returned.
  std::string Push(std::string_view text);

  // Ends the stream for another reason, and returns what was held back. Another stream may follow.
  std::string Finish();

  // The stop string that ended the stream, once there is one.
  const std::optional<std::string>& match() const { return match_; }

 private:
  Shared<std::vector<StopStrings::Stop>> stops_;
  std::vector<uint32_t> matched_;  // For each. Empty until there is text.
  bool include_stop_in_output_;
  std::string held_;
  std::optional<std::string> match_;
};

}  // namespace winnow
