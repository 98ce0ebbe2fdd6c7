#include "engine/scheduler/page_pool.h"

#include <numeric>

#include "base/error.h"

namespace winnow {
namespace {

std::string Key(PagePool::Prefix before, const std::string& text) {
  return std::string(reinterpret_cast<const char*>(&before), sizeof(before)) + text;
}

}  // namespace

PagePool::PagePool(int pages) : pages_(pages), blank_(pages) { std::iota(blank_.rbegin(), blank_.rend(), 0); }

std::vector<int32_t> PagePool::Take(int count) {
  WINNOW_CHECK(count <= FreeCount());
  std::vector<int32_t> taken(count);
  for (int32_t& page : taken) {
    if (blank_.empty()) {
      page = kept_.front();
      kept_.pop_front();
      published_.erase(published_.find(*pages_[page].key));
    } else {
      page = blank_.back();
      blank_.pop_back();
    }
    pages_[page] = {.holders = 1};
  }
  return taken;
}

void PagePool::Share(int32_t page) {
  if (pages_[page].holders++ == 0) kept_.erase(pages_[page].place);
}

void PagePool::Return(std::span<const int32_t> pages) {
  for (size_t left = pages.size(); left > 0; --left) {
    const int32_t page = pages[left - 1];
    Page& state = pages_[page];
    if (--state.holders > 0) continue;
    if (state.key == nullptr) {
      blank_.push_back(page);
    } else {
      state.place = kept_.insert(kept_.end(), page);
    }
  }
}

std::optional<PagePool::Hit> PagePool::Find(Prefix before, const std::string& text) const {
  const auto found = published_.find(Key(before, text));
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

PagePool::Prefix PagePool::Publish(int32_t page, Prefix before, const std::string& text) {
  const auto [entry, is_new] = published_.try_emplace(Key(before, text), Hit{page, ++last_prefix_});
  if (is_new) pages_[page].key = &entry->first;
  return entry->second.prefix;
}

void PagePool::Withdraw(std::span<const int32_t> pages) {
  for (const int32_t page : pages) {
    Page& state = pages_[page];
    if (state.key != nullptr) published_.erase(published_.find(*state.key));
    state = {.holders = state.holders, .withdrawn = true};
  }
}

void PagePool::CheckIntegrity(std::span<const int> holders) const {
  std::vector<int> listings(pages_.size());
  for (const int32_t page : blank_) listings[page] += pages_[page].key == nullptr ? 1 : 2;
  for (const int32_t page : kept_) listings[page] += pages_[page].key != nullptr ? 1 : 2;
  for (size_t page = 0; page < pages_.size(); ++page) {
    WINNOW_CHECK(pages_[page].holders == holders[page] && listings[page] == (holders[page] == 0 ? 1 : 0));
    WINNOW_CHECK(holders[page] <= 1 || pages_[page].key != nullptr || pages_[page].withdrawn);
  }
  for (const auto& [key, hit] : published_) WINNOW_CHECK(pages_[hit.page].key == &key);
}

}  // namespace winnow
