#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace winnow {

// Cuts a stream of text at its first stop string: the one that ends first, and of those the longest. So the result
// does not depend on how the text was divided. Push one token's text at a time and look at match() after each, to
// learn which token of an accepted draft is the last.
class StopMatcher {
 public:
  // Throws Error if a stop string is empty. With none, all text passes straight through.
  StopMatcher(std::vector<std::string> stops, bool include_stop_in_output);

  // The text that can be shown now; what may be the start of a stop string is held back. Whole characters in give
  // whole characters out. After a match, nothing more is returned.
  std::string Push(std::string_view text);

  // Ends the stream for another reason, and returns what was held back. Another stream may follow.
  std::string Finish();

  // The stop string that ended the stream, once there is one.
  const std::optional<std::string>& match() const { return match_; }

 private:
  // One Knuth-Morris-Pratt search.
  struct Search {
    explicit Search(std::string stop_string);
    void Advance(char byte);

    std::string stop;
    std::vector<size_t> borders;  // [i]: the longest proper prefix of stop[0..i] that is also its suffix.
    size_t matched = 0;           // The stream ends in this many of the stop's first bytes.
  };

  std::vector<Search> searches_;  // Longest stop first.
  bool include_stop_in_output_;
  std::string held_;
  std::optional<std::string> match_;
};

}  // namespace winnow
