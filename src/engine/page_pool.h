#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "base/error.h"

namespace winnow {

// The cache's free pages. The last one returned is the first taken, so a cache with little load touches little memory.
class PagePool {
 public:
  explicit PagePool(int pages) : free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int FreeCount() const { return static_cast<int>(free_.size()); }
  std::span<const int32_t> FreePages() const { return free_; }

  std::vector<int32_t> Take(int count) {
    WINNOW_CHECK(count <= FreeCount());
    std::vector<int32_t> pages(free_.rbegin(), free_.rbegin() + count);
    free_.resize(free_.size() - count);
    return pages;
  }

  void Return(std::span<const int32_t> pages) { free_.insert(free_.end(), pages.rbegin(), pages.rend()); }

 private:
  std::vector<int32_t> free_;
};

}  // namespace winnow
