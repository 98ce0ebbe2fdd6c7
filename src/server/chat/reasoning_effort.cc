#include "server/chat/reasoning_effort.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/ascii.h"

namespace winnow {
namespace {

Json Thinking(bool enabled) { return {{"thinking", enabled}, {"enable_thinking", enabled}}; }

bool Mentions(const std::string& prompt, std::string_view level) {
  return AsciiLower(prompt).find(level) != std::string::npos;
}

auto Rank(std::string_view level) { return std::ranges::find(ReasoningEfforts::kLevels, level); }

}  // namespace

ReasoningEfforts::ReasoningEfforts(const std::function<std::string(const Json&)>& render)
    : can_stop_thinking_(render(Thinking(false)) != render(Thinking(true))) {
  const auto at = [&](std::string_view level) {
    Json kwargs = Thinking(true);
    kwargs["reasoning_effort"] = level;
    return render(kwargs);
  };
  const std::string fallback = at("unheard-of");
  std::vector<std::string> distinct;
  for (const std::string_view level : kLevels) {
    if (const std::string prompt = at(level); !prompt.empty() && prompt != fallback) distinct.push_back(prompt);
  }
  // The level that the template falls back on shows only by its name. Where it has none, it might be any.
  bool knows_fallback = fallback.empty();
  for (const std::string_view level : kLevels) {
    const std::string prompt = at(level);
    const auto lacks_it = [&](const std::string& other) { return !Mentions(other, level); };
    const bool is_fallback = prompt == fallback && Mentions(prompt, level) && std::ranges::any_of(distinct, lacks_it);
    if (is_fallback || std::ranges::count(distinct, prompt) > 0) offered_.push_back(level);
    knows_fallback |= is_fallback;
  }
  if (!knows_fallback) offered_.clear();
}

void ReasoningEfforts::Fit(Json& kwargs) const {
  if (offered_.empty() || !kwargs.is_object()) return;
  const bool unwanted = !can_stop_thinking_ && kwargs.value("enable_thinking", Json()) == false;
  const Json asked = unwanted ? Json(kLevels.front()) : kwargs.value("reasoning_effort", Json());
  const auto* const rank = asked.is_string() ? Rank(asked.get_ref<const std::string&>()) : kLevels.end();
  if (rank == kLevels.end()) return;
  const auto level = std::ranges::lower_bound(offered_, rank, {}, Rank);
  kwargs["reasoning_effort"] = level != offered_.end() ? *level : offered_.back();
}

}  // namespace winnow
