#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/step.h"

namespace winnow {

// Stands for a text from its start to the end of a page. It is never used for another, so there are no collisions.
using Prefix = uint64_t;
inline constexpr Prefix kEmptyPrefix = 0;

// A text has entered or left one tier of the cache.
struct CacheEvent {
  bool stored = false;
  bool on_host = false;
  Prefix prefix = kEmptyPrefix;
  Prefix before = kEmptyPrefix;  // These two are set only if it was stored.
  std::string text;
};

// The cache's pages, and who holds them. A full page can be published under its text, and is then shared by all that
// find it. When the last lets go it is kept for reuse, until there is no other page to take. Then it moves to host
// memory, if there is any, where the same index finds it. Each tier evicts what was used least recently.
//
// Host memory that is several times the size of the cache is written through: it gets each page once that is full, so
// that a load has the bus to itself. A smaller one is kept for what the device no longer holds.
//
// Of the other free pages, the last one returned is the first taken, so a cache with little load touches little memory.
class PagePool {
 public:
  // Where a published text is: in a page, in a host page, or in both.
  struct Block {
    Prefix prefix = kEmptyPrefix;
    int32_t page = -1;
    int32_t host_page = -1;
    const std::string* key = nullptr;
    std::vector<int32_t>
        duplicates;            // Held pages in which it was computed again. If there are any, `page` is held too.
    bool is_landmark = false;  // The snapshot after it is of use even to a text that has a later one.
  };

  // There must not be just one host page.
  explicit PagePool(int pages, int host_pages = 0, bool may_write_through = true);

  // Those that nobody holds, kept or not.
  int FreeCount() const { return static_cast<int>(blank_.size() + kept_.size()); }
  bool IsFree(int32_t page) const { return pages_[page].holders == 0; }

  std::vector<int32_t> Take(int count);
  // Takes the block's page. If it has none, that takes a free one, and a swap to fill it.
  int32_t Share(Block& block);
  // A sequence's pages, in order. Its last ones will be the first to be evicted.
  void Return(std::span<const int32_t> pages);

  // `text` is all that the page's contents depend on, besides what came `before`. The result is null if there is no
  // such block, and may be void once a page has been taken.
  Block* Find(Prefix before, const std::string& text);
  // If another page has that text, this one takes its place once nobody holds the other. Otherwise the other could be
  // evicted, and none of the pages after this one would be found.
  Prefix Publish(int32_t page, Prefix before, const std::string& text);
  // Null unless the page is published.
  Block* BlockOf(int32_t page) { return pages_[page].block != nullptr ? pages_[page].block : pages_[page].original; }
  // Nobody will find these pages again, nor any that follows one of them. They must be held.
  void Withdraw(std::span<const int32_t> pages);
  // Takes it out of both tiers.
  void Erase(Block& block);

  // Makes it the first to be evicted from the device, if it is there. Nobody may hold it.
  void Demote(const Block& block);
  // Makes it the last to be evicted from host memory, if it is there.
  void Touch(const Block& block);
  // Stores the next so many pages that would be taken, so that taking them will need no swap. If it writes through,
  // it also stores those published before the last call: the step that fills the later ones has not run yet.
  void StoreAhead(int count);
  // The copies that the calls since the last one need, in order.
  std::vector<PageSwap> TakeSwaps();

  // From then on, they collect until they are taken.
  void RecordEvents() { records_events_ = true; }
  std::vector<CacheEvent> TakeEvents();

  // `holders` counts them for each page.
  void CheckIntegrity(std::span<const int> holders) const;

 private:
  using Queue = std::list<int32_t>;  // The least recently used first.

  struct Page {
    int holders = 0;
    Block* block = nullptr;
    Block* original = nullptr;  // If it is among that one's duplicates.
    Queue::iterator place;      // In `kept_`, if it is there.
    bool withdrawn = false;     // Those that had found it still share it.
  };

  struct HostPage {
    Block* block = nullptr;
    Queue::iterator place;  // In `stored_`, if it has a block.
  };

  static constexpr int kWriteThroughRatio = 4;

  PageSwap TakePage();
  void StoreInPlace(int32_t page);
  // Returns the host page to copy it to, or -1 if it needs no copy.
  int32_t Store(Block& block);
  void Attach(Block& block, int32_t page);
  // Gives it a page in which it has been computed. Nobody may hold the one that it had.
  void Adopt(Block& block, int32_t page);
  void DropDuplicate(int32_t page);
  // A block that is left in neither tier is gone.
  void Detach(Block& block, bool on_host);
  void Record(const Block& block, bool stored, bool on_host);

  std::vector<Page> pages_;
  std::vector<int32_t> blank_;
  Queue kept_;

  bool writes_through_;
  std::vector<HostPage> host_pages_;
  std::vector<int32_t> blank_on_host_;
  Queue stored_;
  std::vector<PageSwap> swaps_;
  // To be written through: those published since StoreAhead was last called, and in the time before that.
  std::vector<std::pair<int32_t, Prefix>> filling_, filled_;

  std::unordered_map<std::string, Block> blocks_;
  Prefix last_prefix_ = kEmptyPrefix;
  bool records_events_ = false;
  std::vector<CacheEvent> events_;
};

}  // namespace winnow
