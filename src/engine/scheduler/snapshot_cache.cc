#include "engine/scheduler/snapshot_cache.h"

#include <array>

namespace winnow {
namespace {

constexpr int kStoredAhead = 2;  // As many as a prompt usually takes.

}  // namespace

// Most snapshots are replaced by a later one within a page, so writing them through would be wasted.
SnapshotCache::SnapshotCache(const Capacity& capacity)
    : first_(capacity.slots),
      count_(capacity.snapshots),
      pool_(capacity.snapshots, capacity.host_snapshots, /*may_write_through=*/false) {}

void SnapshotCache::Restore(Prefix prefix, int slot) {
  PagePool::Block& block = *Find(prefix);
  pool_.Touch(block);
  if (block.page >= 0) {
    restores_[slot] = first_ + block.page;
    pool_.Return(std::array{pool_.Share(block)});  // Which makes it the last to be evicted.
    return;
  }
  restores_.erase(slot);
  CollectSwaps();
  swaps_.push_back({.page = slot, .load_from = block.host_page});
}

std::optional<int32_t> SnapshotCache::Take() {
  return pool_.FreeCount() > 0 ? std::optional(first_ + pool_.Take(1).front()) : std::nullopt;
}

bool SnapshotCache::Publish(int32_t snapshot, Prefix prefix) {
  const bool is_new = !Has(prefix) && published_.emplace(prefix, snapshot).second;
  if (!is_new) Return(snapshot);
  return is_new;
}

void SnapshotCache::Return(int32_t snapshot) { returned_.push_back(snapshot - first_); }

void SnapshotCache::Forget(Prefix prefix) {
  if (PagePool::Block* const block = Find(prefix)) pool_.Erase(*block);
  if (const auto unlisted = published_.extract(prefix)) Return(unlisted.mapped());
}

void SnapshotCache::Demote(Prefix prefix) {
  if (const PagePool::Block* const block = Find(prefix)) pool_.Demote(*block);
}

void SnapshotCache::BeginStep() {
  pool_.Return(std::exchange(returned_, {}));
  for (const auto& [prefix, snapshot] : std::exchange(published_, {})) {
    pool_.Publish(snapshot - first_, prefix, {});
    pool_.Return(std::array{snapshot - first_});
  }
}

void SnapshotCache::TakeCopies(SlotChanges& changes) {
  CollectSwaps();
  changes.state_swaps.awaited = std::exchange(swaps_, {});
  for (const auto& [slot, snapshot] : std::exchange(restores_, {})) changes.restores.push_back({snapshot, slot});
}

std::vector<PageSwap> SnapshotCache::TakeBackgroundSwaps() {
  pool_.StoreAhead(kStoredAhead);
  CollectSwaps();
  return std::exchange(swaps_, {});
}

void SnapshotCache::CollectSwaps() {
  for (PageSwap swap : pool_.TakeSwaps()) {
    swap.page += first_;
    swaps_.push_back(swap);
  }
}

void SnapshotCache::CheckIntegrity(std::span<const int32_t> taken) const {
  std::vector<int> holders(count_);
  for (const int32_t snapshot : taken) ++holders[snapshot - first_];
  for (const auto& [prefix, snapshot] : published_) ++holders[snapshot - first_];
  for (const int32_t page : returned_) ++holders[page];
  pool_.CheckIntegrity(holders);
}

}  // namespace winnow
