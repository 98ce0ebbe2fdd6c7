#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/tensors.h"

namespace winnow {

// Copies pages out of a cache, or back into it. A packed page has its part of each array, one after another.
struct CopyPagesOp {
  std::span<const CacheArray> arrays;  // The list is in host memory, and must outlive any graph that records it.
  const int32_t* pages = nullptr;      // [count]
  int count = 0;
  std::byte* packed = nullptr;  // [count, PackedBytes(arrays)]
  bool unpacks = false;
};

inline size_t PackedBytes(std::span<const CacheArray> arrays) {
  size_t bytes = 0;
  for (const CacheArray& array : arrays) bytes += array.page_bytes;
  return bytes;
}

}  // namespace winnow
