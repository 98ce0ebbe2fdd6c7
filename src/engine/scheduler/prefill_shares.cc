#include "engine/scheduler/prefill_shares.h"

#include <algorithm>
#include <cstddef>

namespace winnow {

std::vector<int> SharePrefill(std::span<const PendingPrefill> prompts, int most_rows) {
  constexpr double kSlack = 1e-6;  // Of a row, for rounding errors.
  std::vector<int> rows(prompts.size());
  double used = 0;
  const auto fill = [&](size_t i, double share) {
    const PendingPrefill& prompt = prompts[i];
    const auto fitting = static_cast<int>((share - used) * prompt.step_rows + kSlack);
    const int more = std::clamp(fitting, 0, std::min(prompt.remaining, most_rows) - rows[i]);
    rows[i] += more;
    used += static_cast<double>(more) / prompt.step_rows;
  };

  std::vector<size_t> shorter;
  for (size_t i = 1; i < prompts.size(); ++i) {
    if (prompts[i].Overtakes(prompts.front())) shorter.push_back(i);
  }
  std::ranges::stable_sort(shorter, {}, [&](size_t i) { return prompts[i].remaining; });
  for (const size_t i : shorter) fill(i, 0.5);
  for (size_t i = 0; i < prompts.size(); ++i) {
    fill(i, 1);
    if (rows[i] < std::min(prompts[i].remaining, most_rows)) break;
  }
  return rows;
}

}  // namespace winnow
