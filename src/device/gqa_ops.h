#pragma once

#include <cstddef>
#include <cstdint>

#include "device/tensors.h"

// Grouped-query attention, for dense decoders. As in layer_ops.h, a row's result is the same bit for bit whatever the
// other rows are.
namespace winnow {

// A cache is made of square blocks, whose side is a page's tokens. A head is one or two sides long.
inline constexpr int kBlockSide = kPageTokens;
inline constexpr int kBlockValues = kBlockSide * kBlockSide;
inline constexpr int kMaxGqaHeadDim = 2 * kBlockSide;

// What follows the blocks of a head in an FP8 page: an Fp8Scale for each token's key and for its value.
struct alignas(16) KvScales {
  Bf16 keys[kPageTokens];
  Bf16 values[kPageTokens];
};

// One layer's keys and values. For each head a page has its keys as blocks of [dimension, token], then its values as
// blocks of [token, dimension]. So both of attention's GEMMs multiply a vector by a block, and sum down its columns.
struct KvCache {
  CacheFormat format = CacheFormat::kBf16;
  std::byte* pages = nullptr;
  int heads = 0;
  int head_dim = 0;

  WINNOW_PORTABLE size_t HeadValues() const { return size_t{2} * head_dim * kPageTokens; }
  WINNOW_PORTABLE size_t HeadBytes() const {
    return format == CacheFormat::kBf16 ? HeadValues() * sizeof(Bf16) : HeadValues() + sizeof(KvScales);
  }
  WINNOW_PORTABLE size_t PageBytes() const { return heads * HeadBytes(); }

  // Where a head's blocks start. Element is Bf16 or Fp8, as the format says.
  template <typename Element>
  WINNOW_PORTABLE Element* Head(int64_t page, int head) const {
    return reinterpret_cast<Element*>(pages + (page * heads + head) * HeadBytes());
  }

  WINNOW_PORTABLE KvScales* Scales(int64_t page, int head) const {
    return reinterpret_cast<KvScales*>(Head<Fp8>(page, head) + HeadValues());
  }

  // From the head's start, for the token at `offset` in its page.
  WINNOW_PORTABLE static int KeyIndex(int offset, int dim) { return dim * kBlockSide + offset; }
  WINNOW_PORTABLE int ValueIndex(int offset, int dim) const {
    return head_dim * kPageTokens + dim / kBlockSide * kBlockValues + offset * kBlockSide + dim % kBlockSide;
  }
};

struct BiasedMatrix {
  Matrix matrix;
  const float* bias = nullptr;  // [matrix.rows] Null if there is none.
};

struct GqaWeights {
  BiasedMatrix q;  // [heads * head_dim, hidden]
  BiasedMatrix k;  // [cache.heads * head_dim, hidden]
  BiasedMatrix v;  // The same.
};

// Everything between a layer's input and its attention: the projections and their biases, then RoPE on the whole of
// each query and key, whose pairs are (i, i + head_dim / 2). All stays FP32 until it is stored.
struct PrepareGqaOp {
  Rows rows;
  Normed x;
  GqaWeights weights;
  const double* frequencies = nullptr;  // [head_dim / 2] As in Rope.
  PageTable page_table;
  KvCache cache;
  bool writes_cache = true;
  Bf16* queries = nullptr;  // [rows, heads, head_dim] Made if it is set.
};

// out[r, h] = sum over s <= position[r] of softmax(scale * query . key[s]) * value[s], with the keys and values of
// head h / (heads / cache.heads). The probabilities may be held as BF16.
struct GqaOp {
  Rows rows;
  const Bf16* queries = nullptr;  // [rows, heads, head_dim]
  int heads = 0;
  KvCache cache;
  PageTable page_table;
  float scale = 0;
  Bf16* out = nullptr;  // [rows, heads, head_dim]

  WINNOW_PORTABLE int GroupSize() const { return heads / cache.heads; }
};

// Attention takes rows in query tiles, which share their reads of the cache: at most `limit` neighbours that are
// consecutive tokens of one page. Returns the rows of the query tile that starts at `row`, or 0 if none does.
WINNOW_PORTABLE int QueryTileRows(const Rows& rows, int row, int limit) {
  const auto continues = [&](int r) {
    return rows.slot[r] == rows.slot[r - 1] && rows.position[r] == rows.position[r - 1] + 1 &&
           rows.position[r] % kPageTokens % limit != 0;
  };
  if (rows.slot[row] < 0 || (row > 0 && continues(row))) return 0;
  int end = row + 1;
  while (end < rows.count && continues(end)) ++end;
  return end - row;
}

}  // namespace winnow
