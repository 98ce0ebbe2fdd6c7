#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/capacity.h"
#include "engine/scheduler/page_pool.h"
#include "engine/step.h"

namespace winnow {

// Snapshots of a recurrent model's state at the ends of pages, each under the prefix that it follows. They are evicted,
// and move to host memory, as pages do. On the devices a snapshot is one more slot, numbered after those of sequences.
class SnapshotCache {
 public:
  explicit SnapshotCache(const Capacity& capacity);

  bool Has(Prefix prefix) { return Find(prefix) != nullptr; }
  // Gives a sequence's slot that state, from either tier, before the rows of the next step that is planned.
  void Restore(Prefix prefix, int slot);

  // A slot for a new snapshot, unless all are being written.
  std::optional<int32_t> Take();
  // Gives it back, with the state after `prefix`, or with nothing. Returns whether the cache was without that state.
  bool Publish(int32_t snapshot, Prefix prefix);
  void Return(int32_t snapshot);
  void Forget(Prefix prefix);
  // Makes it the first to be evicted, if there is one.
  void Demote(Prefix prefix);

  // What was given back since the last call can be used again only now, as the step that writes it has been planned.
  void BeginStep();
  // Adds the copies that must come before a step's rows.
  void TakeCopies(SlotChanges& changes);
  // Those that can run beside them, which include stores of the snapshots that would be evicted next.
  std::vector<PageSwap> TakeBackgroundSwaps();

  // `taken` lists those that have not been given back.
  void CheckIntegrity(std::span<const int32_t> taken) const;

 private:
  PagePool::Block* Find(Prefix prefix) { return pool_.Find(prefix, {}); }
  void CollectSwaps();

  int first_;  // The slot of the pool's page 0.
  int count_;
  PagePool pool_;
  std::map<Prefix, int32_t> published_;  // These two are since BeginStep.
  std::vector<int32_t> returned_;
  std::vector<PageSwap> swaps_;
  std::map<int32_t, int32_t> restores_;  // By the slot that each fills.
};

}  // namespace winnow
