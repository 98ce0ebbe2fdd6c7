#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace winnow {

// A prompt that can have a chunk in the next step.
struct PendingPrefill {
  int32_t priority = 0;
  int remaining = 0;
  int step_rows = 0;      // So many of its rows would fill the step. Later rows take longer, so that differs.
  bool is_short = false;  // Its first token should not wait for a full chunk of another prompt.

  // Only a much shorter prompt may. Like ones gain nothing by sharing, and may have pages in common to wait for.
  bool Overtakes(const PendingPrefill& first) const {
    return priority == first.priority && remaining <= first.remaining / 2;
  }
};

// Divides a step among prompts that are in the order of their turns, and returns the rows of each. Those that overtake
// the first get up to half of the step, the shortest first. The rest goes in order. None gets over `most_rows`.
std::vector<int> SharePrefill(std::span<const PendingPrefill> prompts, int most_rows);

}  // namespace winnow
