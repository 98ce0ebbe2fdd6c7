#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace winnow {

// The cache's pages, and who holds them. A full page can be published under its text, and is then shared by all that
// find it. When the last lets go it is kept for reuse, until there is no other page to take.
//
// Of the other free pages, the last one returned is the first taken, so a cache with little load touches little memory.
class PagePool {
 public:
  // Stands for a text from its start to the end of a page. It is never used for another, so there are no collisions.
  using Prefix = uint64_t;
  static constexpr Prefix kStart = 0;

  struct Hit {
    int32_t page;
    Prefix prefix;
  };

  explicit PagePool(int pages);

  // Those that nobody holds, kept or not.
  int FreeCount() const { return static_cast<int>(blank_.size() + kept_.size()); }
  bool IsFree(int32_t page) const { return pages_[page].holders == 0; }

  std::vector<int32_t> Take(int count);
  void Share(int32_t page);
  // A sequence's pages, in order. Its last ones will be the first to be evicted.
  void Return(std::span<const int32_t> pages);

  // `text` is all that the page's contents depend on, besides what came `before`.
  std::optional<Hit> Find(Prefix before, const std::string& text) const;
  // Does nothing but return the prefix if another page has that text.
  Prefix Publish(int32_t page, Prefix before, const std::string& text);
  // Nobody will find these pages again, nor any that follows one of them. They must be held.
  void Withdraw(std::span<const int32_t> pages);

  // `holders` counts them for each page.
  void CheckIntegrity(std::span<const int> holders) const;

 private:
  struct Page {
    int holders = 0;
    const std::string* key = nullptr;    // In `published_`, if it is there.
    std::list<int32_t>::iterator place;  // In `kept_`, if it is there.
    bool withdrawn = false;              // Those that had found it still share it.
  };

  std::vector<Page> pages_;
  std::vector<int32_t> blank_;
  std::list<int32_t> kept_;  // The least recently used first.
  std::unordered_map<std::string, Hit> published_;
  Prefix last_prefix_ = kStart;
};

}  // namespace winnow
