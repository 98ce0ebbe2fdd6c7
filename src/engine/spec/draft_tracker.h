#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/capacity.h"
#include "engine/spec/prompt_lookup.h"
#include "engine/step.h"

namespace winnow {

// The last stage's own view of each sequence, which is ahead of the scheduler's. It knows which waves a rejection has
// made stale, and which drafts still stand. It never touches a device.
class DraftTracker {
 public:
  explicit DraftTracker(const Capacity& capacity) : capacity_(capacity), chains_(capacity.slots) {}

  // Takes in the step's admissions, and kills its stale entries: those that do not start at their sequence's newest
  // token. No other can, since the scheduler sends the token that a rejection brought after all the stale waves.
  void DropStale(Step& step);
  // Moves each sequence past its outcome, and adds to that any drafts that a lookup finds. Returns how many draft
  // passes the step is to have.
  int Accept(const Step& step, std::span<Outcome> outcomes);
  // Takes the drafts of pass 0, 1, 2..., one for each entry that samples, and adds those that lengthen a chain to
  // `outcomes`. Where an earlier draft stands, it replaces the new one, and must be the input of the next pass.
  void Extend(const Step& step, int pass, std::span<int32_t> drafts, std::span<Outcome> outcomes);

 private:
  struct Chain {
    int position = 0;  // Of the newest token.
    int32_t token = -1;
    std::vector<int32_t> drafts;
    int limit = 0;
    std::optional<PromptLookup> lookup;

    // The most drafts that get rows.
    int Room() const { return token < 0 ? 0 : limit - 1 - position; }
  };

  Capacity capacity_;
  std::vector<Chain> chains_;  // [slots]
};

}  // namespace winnow
