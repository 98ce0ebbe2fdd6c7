#include "engine/scheduler/page_pool.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

std::string Key(Prefix before, const std::string& text) {
  return std::string(reinterpret_cast<const char*>(&before), sizeof(before)) + text;
}

int32_t PopBack(std::vector<int32_t>& pages) {
  const int32_t page = pages.back();
  pages.pop_back();
  return page;
}

}  // namespace

PagePool::PagePool(int pages, int host_pages, bool may_write_through)
    : pages_(pages),
      blank_(pages),
      writes_through_(may_write_through && host_pages >= kWriteThroughRatio * pages),
      host_pages_(host_pages),
      blank_on_host_(host_pages) {
  WINNOW_CHECK(host_pages != 1);  // Making room for a load would evict what is to be loaded.
  std::iota(blank_.rbegin(), blank_.rend(), 0);
  std::iota(blank_on_host_.rbegin(), blank_on_host_.rend(), 0);
}

std::vector<int32_t> PagePool::Take(int count) {
  std::vector<int32_t> taken(count);
  for (int32_t& page : taken) {
    const PageSwap swap = TakePage();
    if (swap.store_to >= 0) swaps_.push_back(swap);
    page = swap.page;
  }
  return taken;
}

PageSwap PagePool::TakePage() {
  WINNOW_CHECK(FreeCount() > 0);
  PageSwap swap;
  if (blank_.empty()) {
    swap.page = kept_.front();
    kept_.pop_front();
    Block& evicted = *pages_[swap.page].block;
    swap.store_to = Store(evicted);
    Detach(evicted, /*on_host=*/false);
  } else {
    swap.page = PopBack(blank_);
  }
  pages_[swap.page] = {.holders = 1};
  return swap;
}

int32_t PagePool::Share(Block& block) {
  if (block.page >= 0) {
    if (pages_[block.page].holders++ == 0) kept_.erase(pages_[block.page].place);
    return block.page;
  }
  Touch(block);
  PageSwap& swap = swaps_.emplace_back(TakePage());
  swap.load_from = block.host_page;
  Attach(block, swap.page);
  return block.page;
}

void PagePool::Return(std::span<const int32_t> pages) {
  for (size_t left = pages.size(); left > 0; --left) {
    const int32_t page = pages[left - 1];
    Page& state = pages_[page];
    if (--state.holders > 0) continue;
    DropDuplicate(page);
    if (state.block == nullptr) {
      blank_.push_back(page);
      continue;
    }
    state.place = kept_.insert(kept_.end(), page);
    if (!state.block->duplicates.empty()) Adopt(*state.block, state.block->duplicates.back());
  }
}

PagePool::Block* PagePool::Find(Prefix before, const std::string& text) {
  const auto found = blocks_.find(Key(before, text));
  return found == blocks_.end() ? nullptr : &found->second;
}

Prefix PagePool::Publish(int32_t page, Prefix before, const std::string& text) {
  const auto [entry, is_new] = blocks_.try_emplace(Key(before, text));
  Block& block = entry->second;
  if (is_new) block = {.prefix = ++last_prefix_, .key = &entry->first};
  if (block.page < 0 || IsFree(block.page)) {
    Adopt(block, page);
  } else {
    block.duplicates.push_back(page);
    pages_[page].original = &block;
  }
  return block.prefix;
}

void PagePool::Adopt(Block& block, int32_t page) {
  DropDuplicate(page);
  if (block.page < 0) {
    Attach(block, page);
  } else {
    pages_[page].block = std::exchange(pages_[block.page].block, nullptr);
    kept_.erase(pages_[block.page].place);
    blank_.push_back(std::exchange(block.page, page));
  }
  if (writes_through_) filling_.emplace_back(page, block.prefix);
  if (block.host_page >= 0) Detach(block, /*on_host=*/true);  // It was computed again, and may have rounded otherwise.
}

void PagePool::DropDuplicate(int32_t page) {
  if (Block* const original = std::exchange(pages_[page].original, nullptr)) std::erase(original->duplicates, page);
}

void PagePool::Withdraw(std::span<const int32_t> pages) {
  for (const int32_t page : pages) {
    pages_[page].withdrawn = true;
    DropDuplicate(page);
    if (Block* const block = pages_[page].block) Erase(*block);
  }
}

void PagePool::Erase(Block& block) {
  const int32_t page = block.page;
  while (!block.duplicates.empty()) DropDuplicate(block.duplicates.back());
  if (block.host_page >= 0) Detach(block, /*on_host=*/true);
  if (page < 0) return;
  Detach(block, /*on_host=*/false);
  if (!IsFree(page)) return;
  kept_.erase(pages_[page].place);
  blank_.push_back(page);
}

void PagePool::Demote(const Block& block) {
  if (block.page >= 0) kept_.splice(kept_.begin(), kept_, pages_[block.page].place);
}

void PagePool::Touch(const Block& block) {
  if (block.host_page >= 0) stored_.splice(stored_.end(), stored_, host_pages_[block.host_page].place);
}

int32_t PagePool::Store(Block& block) {
  if (host_pages_.empty() || block.host_page >= 0) {
    Touch(block);
    return -1;
  }
  if (blank_on_host_.empty()) Detach(*host_pages_[stored_.front()].block, /*on_host=*/true);
  block.host_page = PopBack(blank_on_host_);
  host_pages_[block.host_page] = {&block, stored_.insert(stored_.end(), block.host_page)};
  Record(block, /*stored=*/true, /*on_host=*/true);
  return block.host_page;
}

void PagePool::StoreAhead(int count) {
  // With too little host memory, these would evict one another in every step.
  int left = std::min(count, static_cast<int>(host_pages_.size()) / 2) - static_cast<int>(blank_.size());
  for (auto page = kept_.begin(); page != kept_.end() && left > 0; ++page, --left) StoreInPlace(*page);
  for (const auto& [page, prefix] : std::exchange(filled_, std::exchange(filling_, {}))) {
    if (pages_[page].block != nullptr && pages_[page].block->prefix == prefix) StoreInPlace(page);
  }
}

void PagePool::StoreInPlace(int32_t page) {
  if (const int32_t to = Store(*pages_[page].block); to >= 0) swaps_.push_back({.page = page, .store_to = to});
}

std::vector<PageSwap> PagePool::TakeSwaps() {
  // A copy of what is on the device again is the first to go. Any earlier, a store would have to wait for the load.
  for (const PageSwap& swap : swaps_) {
    if (swap.load_from < 0 || writes_through_) continue;
    const HostPage& loaded = host_pages_[swap.load_from];
    if (loaded.block != nullptr && loaded.block->page == swap.page)
      stored_.splice(stored_.begin(), stored_, loaded.place);
  }
  return std::exchange(swaps_, {});
}

void PagePool::Attach(Block& block, int32_t page) {
  block.page = page;
  pages_[page].block = &block;
  Record(block, /*stored=*/true, /*on_host=*/false);
}

void PagePool::Detach(Block& block, bool on_host) {
  if (on_host) {
    stored_.erase(std::exchange(host_pages_[block.host_page], {}).place);
    blank_on_host_.push_back(std::exchange(block.host_page, -1));
  } else {
    pages_[std::exchange(block.page, -1)].block = nullptr;
  }
  Record(block, /*stored=*/false, on_host);
  if (block.page < 0 && block.host_page < 0) blocks_.erase(blocks_.find(*block.key));
}

void PagePool::Record(const Block& block, bool stored, bool on_host) {
  if (!records_events_) return;
  CacheEvent& event = events_.emplace_back(CacheEvent{.stored = stored, .on_host = on_host, .prefix = block.prefix});
  if (!stored) return;
  std::memcpy(&event.before, block.key->data(), sizeof(Prefix));
  event.text = block.key->substr(sizeof(Prefix));
}

std::vector<CacheEvent> PagePool::TakeEvents() { return std::exchange(events_, {}); }

void PagePool::CheckIntegrity(std::span<const int> holders) const {
  std::vector<int> listings(pages_.size());
  for (const int32_t page : blank_) listings[page] += pages_[page].block == nullptr ? 1 : 2;
  for (const int32_t page : kept_) listings[page] += pages_[page].block != nullptr ? 1 : 2;
  for (size_t page = 0; page < pages_.size(); ++page) {
    WINNOW_CHECK(pages_[page].holders == holders[page] && listings[page] == (holders[page] == 0 ? 1 : 0));
    WINNOW_CHECK(holders[page] <= 1 || pages_[page].block != nullptr || pages_[page].withdrawn);
  }
  size_t stored = 0;
  for (const auto& [key, block] : blocks_) {
    WINNOW_CHECK(block.key == &key && (block.page >= 0 || block.host_page >= 0));
    WINNOW_CHECK(block.page < 0 || pages_[block.page].block == &block);
    WINNOW_CHECK(block.host_page < 0 || host_pages_[block.host_page].block == &block);
    for (const int32_t page : block.duplicates)
      WINNOW_CHECK(pages_[page].original == &block && !IsFree(page) && block.page >= 0 && !IsFree(block.page));
    stored += block.host_page >= 0 ? 1 : 0;
  }
  WINNOW_CHECK(stored == stored_.size() && stored + blank_on_host_.size() == host_pages_.size());
}

}  // namespace winnow
