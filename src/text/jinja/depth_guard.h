#pragma once

#include "base/error.h"

namespace winnow::jinja {

// Counts one level of a recursion for as long as it lives, so that no template can overflow the stack.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) {
    if (depth >= limit) throw Error("the template nests or recurses too deeply");
    ++depth;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace winnow::jinja
