#pragma once

#include <cstddef>
#include <utility>

#include "base/error.h"
#include "base/numeric.h"
#include "device/device.h"

namespace winnow {

// Carves arrays out of one allocation. A layout is a function of an Arena that takes everything it needs. It runs once
// against an arena that only counts and then against a real one, so a plan cannot differ from what is allocated.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  // Only counts: every array is null.
  Arena() = default;
  Arena(Buffer buffer, size_t bytes) : buffer_(std::move(buffer)), capacity_(bytes) {}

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
    const size_t offset = std::exchange(used_, used_ + RoundUp(count * sizeof(T), kAlignment));
    if (buffer_ == nullptr) return nullptr;
    WINNOW_CHECK(used_ <= capacity_);
    return reinterpret_cast<T*>(buffer_.get() + offset);
  }

  size_t used() const { return used_; }

 private:
  Buffer buffer_{nullptr, nullptr};
  size_t capacity_ = 0;
  size_t used_ = 0;
};

}  // namespace winnow
