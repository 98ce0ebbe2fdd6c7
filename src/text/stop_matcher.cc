#include "text/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace winnow {

StopMatcher::Search::Search(std::string stop_string) : stop(std::move(stop_string)), borders(stop.size()) {
  for (size_t i = 1; i < stop.size(); ++i) {
    Advance(stop[i]);
    borders[i] = matched;
  }
  matched = 0;
}

void StopMatcher::Search::Advance(char byte) {
  while (matched > 0 && stop[matched] != byte) matched = borders[matched - 1];
  if (stop[matched] == byte) ++matched;
}

StopMatcher::StopMatcher(std::vector<std::string> stops, bool include_stop_in_output)
    : include_stop_in_output_(include_stop_in_output) {
  std::ranges::sort(stops, std::ranges::greater(), &std::string::size);
  for (std::string& stop : stops) {
    if (stop.empty()) throw Error("a stop string must not be empty");
    searches_.emplace_back(std::move(stop));
  }
}

std::string StopMatcher::Push(std::string_view text) {
  if (match_) return {};
  for (const char byte : text) {
    held_ += byte;
    for (Search& search : searches_) {
      search.Advance(byte);
      if (search.matched < search.stop.size()) continue;
      match_ = search.stop;
      if (!include_stop_in_output_) held_.resize(held_.size() - search.stop.size());
      return Finish();
    }
  }
  size_t hold = 0;
  if (!include_stop_in_output_) {
    for (const Search& search : searches_) hold = std::max(hold, search.matched);
  }
  std::string ready = held_.substr(0, held_.size() - hold);
  held_.erase(0, ready.size());
  return ready;
}

std::string StopMatcher::Finish() {
  for (Search& search : searches_) search.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace winnow
