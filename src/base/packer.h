#pragma once

#include <cstddef>
#include <utility>

#include "base/numeric.h"

namespace winnow {

// Lays arrays end to end in a block, each at a multiple of the alignment. With a null block it only counts their bytes.
class Packer {
 public:
  explicit Packer(std::byte* block, size_t alignment) : block_(block), alignment_(alignment) {}

  template <typename T>
  T* Take(size_t count = 1) {
    const size_t offset = std::exchange(used_, used_ + RoundUp(count * sizeof(T), alignment_));
    return block_ == nullptr ? nullptr : reinterpret_cast<T*>(block_ + offset);
  }

  size_t used() const { return used_; }

 private:
  std::byte* block_;
  size_t alignment_;
  size_t used_ = 0;
};

}  // namespace winnow
