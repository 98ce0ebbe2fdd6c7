#include "support/logprobs.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace winnow::test {

std::string LogprobError::Text() const { return fmt::format("{:.3f} ({:.3f})", mean, tail); }

LogprobError CompareLogprobs(std::span<const float> actual, std::span<const float> expected) {
  WINNOW_CHECK(!actual.empty() && actual.size() == expected.size());
  std::vector<double> errors(actual.size());
  std::ranges::transform(actual, expected, errors.begin(),
                         [](float a, float b) { return std::isnan(a - b) ? HUGE_VAL : std::abs(a - b); });
  std::ranges::sort(errors);
  return {std::reduce(errors.begin(), errors.end()) / static_cast<double>(errors.size()),
          errors[errors.size() * 95 / 100]};
}

}  // namespace winnow::test
