#include "text/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace winnow {

StopStrings::Stop::Stop(std::string its_text) : text(std::move(its_text)), borders(text.size()) {
  for (size_t i = 1; i < text.size(); ++i) borders[i] = Advance(borders[i - 1], text[i]);
}

uint32_t StopStrings::Stop::Advance(uint32_t matched, char byte) const {
  while (matched > 0 && text[matched] != byte) matched = borders[matched - 1];
  return text[matched] == byte ? matched + 1 : matched;
}

StopStrings::StopStrings(std::vector<std::string> stops) {
  if (std::ranges::count(stops, "") > 0) throw Error("a stop string must not be empty");
  std::ranges::sort(stops, std::ranges::greater(), &std::string::size);
  stops_ = Shared(std::vector<Stop>(stops.begin(), stops.end()));
}

StopMatcher::StopMatcher(const StopStrings& stops, bool include_stop_in_output)
    : stops_(stops.stops_), include_stop_in_output_(include_stop_in_output) {}

std::string StopMatcher::Push(std::string_view text) {
  if (match_) return {};
  matched_.resize(stops_->size());
  for (const char byte : text) {
    held_ += byte;
    for (size_t i = 0; i < matched_.size(); ++i) {
      const StopStrings::Stop& stop = (*stops_)[i];
      matched_[i] = stop.Advance(matched_[i], byte);
      if (matched_[i] < stop.text.size()) continue;
      match_ = stop.text;
      if (!include_stop_in_output_) held_.resize(held_.size() - stop.text.size());
      return Finish();
    }
  }
  const size_t hold = include_stop_in_output_ || matched_.empty() ? 0 : std::ranges::max(matched_);
  std::string ready = held_.substr(0, held_.size() - hold);
  held_.erase(0, ready.size());
  return ready;
}

std::string StopMatcher::Finish() {
  matched_.clear();
  return std::exchange(held_, {});
}

}  // namespace winnow
