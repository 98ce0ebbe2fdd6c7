#pragma once

#include <memory>
#include <utility>

namespace winnow {

// A value that never changes, and that its copies therefore share.
template <typename T>
class Shared {
 public:
  Shared() = default;
  explicit Shared(T value) : value_(std::make_shared<const T>(std::move(value))) {}

  const T& operator*() const {
    static const T kEmpty{};
    return value_ ? *value_ : kEmpty;
  }
  const T* operator->() const { return &**this; }

 private:
  std::shared_ptr<const T> value_;
};

}  // namespace winnow
