#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "engine/request.h"
#include "engine/step.h"

namespace winnow {

// A mask for each row of one sequence's chain, as far as its first illegal draft. They are built on a pool of
// threads, and those of a slow source on a second one, where they hold up no quick request.
class MaskBuilder {
 public:
  using Clock = std::chrono::steady_clock;

  // Builds the first mask on the caller's thread. Another calls `wake` after each later one.
  MaskBuilder(std::shared_ptr<MaskSource> source, int vocabulary, std::function<void()> wake);
  MaskBuilder(const MaskBuilder&) = delete;
  MaskBuilder& operator=(const MaskBuilder&) = delete;
  // Does not wait for a mask that is being built.
  ~MaskBuilder();

  // Moves to another chain, and keeps the masks that still hold. The output only ever grows.
  void Follow(std::span<const int32_t> output, std::span<const int32_t> drafts);

  struct Status {
    int rows = 0;            // The first so many have their masks. After a failure, all do.
    bool complete = false;   // No more will come for this chain.
    Clock::duration cost{};  // Of building those since the chain last changed.
  };
  // Waits for the chain to be complete, if there is time.
  Status Await(Clock::time_point deadline = {}) const;

  // Gives `count` samples the masks of the rows from `first_row` on, as far as there are any. Throws if they
  // could not be built.
  void CopyTo(int first_row, int count, int first_sample, Masks& masks) const;

 private:
  struct Chain;

  std::shared_ptr<Chain> chain_;
};

}  // namespace winnow
