#include <algorithm>

#include "device/cpu/ops.h"

namespace winnow::cpu {

void CopyPages(const CopyPagesOp& op) {
  std::byte* packed = op.packed;
  for (const int32_t page : std::span(op.pages, op.count)) {
    for (const CacheArray& array : op.arrays) {
      std::byte* const cached = array.pages + page * array.page_bytes;
      std::copy_n(op.unpacks ? packed : cached, array.page_bytes, op.unpacks ? cached : packed);
      packed += array.page_bytes;
    }
  }
}

}  // namespace winnow::cpu
