#include "device/cpu/product_kernels.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/product_kernels.cc"
#include <hwy/foreach_target.h>

#include "device/cpu/simd-inl.h"

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define WINNOW_UNROLL _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace winnow::cpu::HWY_NAMESPACE {
namespace {

constexpr int kAccumulators = kLanes == 16 ? 24 : 12;  // Three quarters of the registers.
constexpr int kTileInputs = 6;

// How many vectors wide a register tile of `rows` can be, within 64 columns.
constexpr int TileVectors(int rows) {
  return std::min({8, 64 / kLanes, static_cast<int>(std::bit_floor(static_cast<unsigned>(kAccumulators / rows)))});
}

template <int Rows, int Vectors>
struct Tile {
  HWY_INLINE Tile() {
    WINNOW_UNROLL for (int r = 0; r < Rows; ++r) {
      WINNOW_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::Zero(kF);
    }
  }

  // sums[r] += column[r * stride] * line
  template <typename T>
  HWY_INLINE void AddOuterProduct(const float* column, ptrdiff_t stride, const T* line) {
    WINNOW_UNROLL for (ptrdiff_t v = 0; v < Vectors; ++v) {
      const Floats values = Read(line + v * kLanes);
      WINNOW_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][v] = hn::MulAdd(Splat(column[r * stride]), values, sums[r][v]);
      }
    }
  }

  // out[r * stride + ..] += sums[r] * scale
  HWY_INLINE void AddTo(float* out, ptrdiff_t stride, float scale) const {
    WINNOW_UNROLL for (int r = 0; r < Rows; ++r) {
      WINNOW_UNROLL for (ptrdiff_t v = 0; v < Vectors; ++v) {
        float* at = out + r * stride + v * kLanes;
        Write(hn::MulAdd(sums[r][v], Splat(scale), Read(at)), at);
      }
    }
  }

  Floats sums[Rows][Vectors];
};

template <typename T>
HWY_INLINE void Decode(const T* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) Write(Read(from + i), to + i);
}

// A decoder names the codes of a WeightFormat, which Read turns into floats, and gives the factor of a block's sums.
struct Bf16Decoder {
  using Code = Bf16;
  static float Scale(const Panel& /*panel*/, int /*block*/) { return 1; }
};

struct Fp8Decoder {
  using Code = Fp8;
  static float Scale(const Panel& panel, int block) { return panel.scales[block] * kFp8ReadFactor; }
};

// Asks for the line that is one block ahead, since the hardware's prefetcher stops at the end of each page.
template <typename Code>
HWY_INLINE void PrefetchNextBlock(const Code* line) {
  for (size_t i = 0; i < kPanelRows; i += 64 / sizeof(Code))
    hwy::Prefetch(line + ptrdiff_t{kBlockCols} * kPanelRows + i);
}

// sums[i] += scale * block x[i][col..], for `count` inputs, at most Inputs. The block is [kBlockCols, kPanelRows].
template <int Inputs, typename Code>
void MultiplyBlock(const Code* block, float scale, const Bf16* const* x, int col, int count, PanelSums* sums) {
  if constexpr (Inputs > 1) {
    if (count < Inputs) return MultiplyBlock<Inputs - 1>(block, scale, x, col, count, sums);
  }
  HWY_ALIGN float inputs[Inputs][kBlockCols];
  for (int i = 0; i < Inputs; ++i) {
    Decode(x[i] + col, kBlockCols, inputs[i]);
    hwy::Prefetch(x[i] + col + kBlockCols);
    hwy::Prefetch(x[i] + col + kBlockCols + kBlockCols / 2);
  }
  constexpr int kVectors = TileVectors(Inputs);
  for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    Tile<Inputs, kVectors> tile;
    for (ptrdiff_t c = 0; c < kBlockCols; ++c) {
      if constexpr (!std::is_same_v<Code, float>) PrefetchNextBlock(block + c * kPanelRows);
      tile.AddOuterProduct(&inputs[0][c], kBlockCols, block + c * kPanelRows + row);
    }
    tile.AddTo(&sums[0][row], kPanelRows, scale);
  }
}

// Few inputs decode the weights in registers, and many share a decoded block. Decoding is exact, so the sums agree.
template <typename Decoder>
void MultiplyWith(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  std::memset(sums, 0, count * sizeof(PanelSums));
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    const auto* block = reinterpret_cast<const typename Decoder::Code*>(panel.codes) + ptrdiff_t{col} * kPanelRows;
    const float scale = Decoder::Scale(panel, col / kBlockCols);
    if (count <= kTileInputs) {
      MultiplyBlock<kTileInputs>(block, scale, x, col, count, sums);
      continue;
    }
    HWY_ALIGN float decoded[kBlockCols * kPanelRows];
    for (int at = 0; at < kBlockCols * kPanelRows; at += kPanelRows) {
      PrefetchNextBlock(block + at);
      Decode(block + at, kPanelRows, decoded + at);
    }
    for (int i = 0; i < count; i += kTileInputs) {
      MultiplyBlock<kTileInputs>(decoded, scale, x + i, col, count - i, sums + i);
    }
  }
}

}  // namespace

void MultiplyPanel(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  switch (panel.format) {
    case WeightFormat::kBf16:
      return MultiplyWith<Bf16Decoder>(panel, x, count, sums);
    case WeightFormat::kFp8:
      return MultiplyWith<Fp8Decoder>(panel, x, count, sums);
  }
}

float SumStream(const float* values, int count) {
  constexpr int kAhead = 2048;  // As many bytes as a block of BF16.
  Floats total = hn::Zero(kF);
  for (const float* line = values; line < values + count; line += kPanelRows) {
    Floats sum = hn::Zero(kF);
    WINNOW_UNROLL for (int i = 0; i < kPanelRows; i += 16) hwy::Prefetch(line + kAhead + i);
    WINNOW_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) sum += Read(line + i);
    total += sum;
  }
  return SumLanes(total);
}

void DotKeys(const float* queries, const Bf16* const* keys, int count, float* scores, int stride) {
  constexpr int kKeys = std::min(kKeyGroup, TileVectors(kHeadGroup));
  for (int first = 0; first < count; first += kKeys) {
    Tile<kHeadGroup, kKeys> tile;
    for (int i = 0; i < kKeyDim; i += kLanes) {
      WINNOW_UNROLL for (int s = 0; s < kKeys; ++s) {
        const Floats key = Read(keys[first + s] + i);
        WINNOW_UNROLL for (ptrdiff_t h = 0; h < kHeadGroup; ++h) {
          tile.sums[h][s] = hn::MulAdd(Read(queries + h * kKeyDim + i), key, tile.sums[h][s]);
        }
      }
    }
    WINNOW_UNROLL for (int h = 0; h < kHeadGroup; ++h) {
      WINNOW_UNROLL for (int s = 0; s < kKeys; ++s) scores[h * stride + first + s] = SumLanes(tile.sums[h][s]);
    }
  }
}

void MixLatents(const float* weights, int stride, const Bf16* const* keys, int count, float* sums) {
  constexpr int kVectors = TileVectors(kHeadGroup);
  for (int i = 0; i < kLatentDim; i += kVectors * kLanes) {
    Tile<kHeadGroup, kVectors> tile;
    for (int s = 0; s < count; ++s) tile.AddOuterProduct(weights + s, stride, keys[s] + i);
    tile.AddTo(sums + i, kLatentDim, 1);
  }
}

void ScorePage(const IndexHeads& queries, const IndexPage& page, int count, float* scores) {
  constexpr int kKeys = kAccumulators / 3;
  constexpr int kVectors = 2;
  for (int first = 0; first < count; first += kKeys) {
    HWY_ALIGN float keys[kKeys][kIndexDim];
    for (int s = 0; s < kKeys; ++s) Decode(page.keys[first + s], kIndexDim, keys[s]);
    Tile<kKeys, 1> totals;
    for (int head = 0; head < queries.heads; head += kVectors * kLanes) {
      Tile<kKeys, kVectors> dots;
      for (int i = 0; i < kIndexDim; ++i) dots.AddOuterProduct(&keys[0][i], kIndexDim, &queries.values[i][head]);
      WINNOW_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats weights = Read(&queries.weights[head + v * kLanes]);
        WINNOW_UNROLL for (int s = 0; s < kKeys; ++s) {
          totals.sums[s][0] = hn::MulAdd(hn::Max(dots.sums[s][v], hn::Zero(kF)), weights, totals.sums[s][0]);
        }
      }
    }
    for (int s = 0; s < std::min(kKeys, count - first); ++s) {
      scores[first + s] = SumLanes(totals.sums[s][0]) * kFp8ReadFactor * page.scales[first + s];
    }
  }
}

}  // namespace winnow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace winnow::cpu {

HWY_EXPORT(MultiplyPanel);
void MultiplyPanel(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanel)(panel, x, count, sums);
}

HWY_EXPORT(SumStream);
float SumStream(const float* values, int count) { return HWY_DYNAMIC_DISPATCH(SumStream)(values, count); }

HWY_EXPORT(DotKeys);
void DotKeys(const float* queries, const Bf16* const* keys, int count, float* scores, int stride) {
  HWY_DYNAMIC_DISPATCH(DotKeys)(queries, keys, count, scores, stride);
}

HWY_EXPORT(MixLatents);
void MixLatents(const float* weights, int stride, const Bf16* const* keys, int count, float* sums) {
  HWY_DYNAMIC_DISPATCH(MixLatents)(weights, stride, keys, count, sums);
}

HWY_EXPORT(ScorePage);
void ScorePage(const IndexHeads& queries, const IndexPage& page, int count, float* scores) {
  HWY_DYNAMIC_DISPATCH(ScorePage)(queries, page, count, scores);
}

}  // namespace winnow::cpu
#endif
