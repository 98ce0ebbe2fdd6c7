#pragma once

#include <cstddef>
#include <utility>

#include "base/error.h"
#include "base/packer.h"
#include "device/device.h"

namespace winnow {

// Carves arrays out of one allocation. A layout is a function of an Arena that takes everything it needs. It runs once
// against an arena that only counts and then against a real one, so a plan cannot differ from what is allocated.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  // Only counts: every array is null.
  Arena() = default;
  Arena(Buffer buffer, size_t bytes)
      : buffer_(std::move(buffer)), capacity_(bytes), packer_(buffer_.get(), kAlignment) {}

  template <typename Layout>
  static size_t Measure(const Layout& layout) {
    Arena counter;
    layout(counter);
    return counter.used();
  }

  // The result owns the arrays that `layout` took on its second run.
  template <typename Layout>
  static Arena Build(Device& device, const Layout& layout) {
    const size_t bytes = Measure(layout);
    Arena arena(device.Allocate(bytes), bytes);
    layout(arena);
    return arena;
  }

  // Its contents are undefined.
  template <typename T>
  T* Take(size_t count) {
    T* const array = packer_.Take<T>(count);
    WINNOW_CHECK(buffer_ == nullptr || used() <= capacity_);
    return array;
  }

  size_t used() const { return packer_.used(); }

 private:
  Buffer buffer_{nullptr, nullptr};
  size_t capacity_ = 0;
  Packer packer_{nullptr, kAlignment};
};

}  // namespace winnow
