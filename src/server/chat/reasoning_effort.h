#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace winnow {

// The levels of reasoning that a chat template offers, found by trying it. GLM's take a level that they do not know for
// the maximum, and GLM-5.3's cannot turn thinking off, so a request for little reasoning would get the most.
class ReasoningEfforts {
 public:
  static constexpr std::array<std::string_view, 7> kLevels = {"none", "minimal", "low", "medium",
                                                              "high", "xhigh",   "max"};

  // `render` gives a sample prompt under these template variables, or nothing if the template fails.
  explicit ReasoningEfforts(const std::function<std::string(const Json& kwargs)>& render);

  // Changes `reasoning_effort` to the least level on offer that is not below it, or else the highest. If thinking is to
  // be off and the template has no switch for it, that is the least of all.
  void Fit(Json& kwargs) const;

 private:
  std::vector<std::string_view> offered_;  // In order. Empty if trying the template did not show them all.
  bool can_stop_thinking_;
};

}  // namespace winnow
