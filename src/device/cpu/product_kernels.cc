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

// The same for any number of inputs, which share a decoded block.
void MultiplyDecoded(const float* block, float scale, const Bf16* const* x, int col, int count, PanelSums* sums) {
  for (int i = 0; i < count; i += kTileInputs) {
    MultiplyBlock<kTileInputs>(block, scale, x + i, col, count - i, sums + i);
  }
}

// For codes that Read turns into weights, but for one scale to a block. Few inputs decode them in registers. Decoding
// is exact, so the sums agree.
template <typename Code>
void MultiplyPlain(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  const auto* scales = reinterpret_cast<const float*>(panel.table.scales);
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    const auto* block = reinterpret_cast<const Code*>(panel.codes) + ptrdiff_t{col} * kPanelRows;
    const float scale = std::is_same_v<Code, Fp8> ? scales[col / kBlockCols] * kFp8ReadFactor : 1;
    if (count <= kTileInputs) {
      MultiplyBlock<kTileInputs>(block, scale, x, col, count, sums);
      continue;
    }
    HWY_ALIGN float decoded[kBlockCols * kPanelRows];
    for (int at = 0; at < kBlockCols * kPanelRows; at += kPanelRows) {
      PrefetchNextBlock(block + at);
      Decode(block + at, kPanelRows, decoded + at);
    }
    MultiplyDecoded(decoded, scale, x, col, count, sums);
  }
}

// Quantised codes. At(line, row) reads one input's codes from an output on, as their values divided by kFactor.
template <typename Code>
struct ByteCodes {
  static constexpr int kLineBytes = kPanelRows;
  static constexpr float kFactor = std::is_same_v<Code, Fp8> ? kFp8ReadFactor : 1;
  static HWY_INLINE Floats At(const uint8_t* line, int row) { return Read(reinterpret_cast<const Code*>(line) + row); }
};

template <bool kFloat>
struct NibbleCodes {
  static constexpr int kLineBytes = kPanelRows / 2;
  static constexpr float kFactor = kFloat ? 0.5F : 1;

  static HWY_INLINE Floats At(const uint8_t* line, int row) {
    const Ints bytes = ReadBytes(line + row % kLineBytes);
    const Ints codes = row < kLineBytes ? bytes & hn::Set(kI, 0xF) : hn::ShiftRight<4>(bytes);
    if constexpr (!kFloat) return hn::ConvertTo(kF, codes);
    const Words words = hn::BitCast(kW, codes);
    const Words doubled = (SplatWord(kDoubledFp4) >> hn::ShiftLeft<2>(words & SplatWord(7))) & SplatWord(0xF);
    return hn::CopySignToAbs(hn::ConvertTo(kF, hn::BitCast(kI, doubled)), hn::BitCast(kF, hn::ShiftLeft<28>(words)));
  }
};

// One line of a PanelTable, with an entry for every output.
struct TableLine {
  static constexpr int kVectors = kPanelRows / kLanes;

  HWY_INLINE TableLine(const Panel& panel, int line, float factor) {
    const PanelTable& table = panel.table;
    const ptrdiff_t first = ptrdiff_t{line} * table.Entries();
    const auto read = [&]<typename T>(const T* entries, float by, Floats* to) HWY_ATTR {
      for (int row = 0; row < kPanelRows && table.repeat == 1; row += kLanes) {
        *to++ = Read(entries + first + row) * Splat(std::is_same_v<T, Fp8> ? by * kFp8ReadFactor : by);
      }
      for (int entry = 0; entry < table.Entries() && table.repeat > 1; ++entry) {
        const Floats value = Splat(Value(entries[first + entry]) * by);
        for (int row = 0; row < table.repeat; row += kLanes) *to++ = value;
      }
    };
    factor *= *table.factor;
    if (table.scale_type == ScaleType::kF32) read(reinterpret_cast<const float*>(table.scales), factor, scales);
    if (table.scale_type == ScaleType::kBf16) read(reinterpret_cast<const Bf16*>(table.scales), factor, scales);
    if (table.scale_type == ScaleType::kF16) read(reinterpret_cast<const F16*>(table.scales), factor, scales);
    if (table.scale_type == ScaleType::kFp8) read(reinterpret_cast<const Fp8*>(table.scales), factor, scales);
    if (table.zero_points != nullptr) {
      read(table.zero_points, 1, zero_points);
    } else {
      for (Floats& zero_point : zero_points) zero_point = Splat(Encoding{panel.format}.DefaultZeroPoint());
    }
  }

  template <typename T>
  static HWY_INLINE float Value(T entry) {
    if constexpr (std::is_arithmetic_v<T>) {
      return entry;
    } else {
      return ToFloat(entry);
    }
  }

  Floats scales[kVectors];
  Floats zero_points[kVectors];
};

// For codes whose scales vary within a block.
template <typename Codes>
void MultiplyTabled(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  constexpr int kPrefetchBytes = 4096;
  const PanelTable& table = panel.table;
  const auto* codes = reinterpret_cast<const uint8_t*>(panel.codes);
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    HWY_ALIGN float decoded[kBlockCols][kPanelRows];
    for (int c = 0; c < kBlockCols;) {
      const int index = table.line_of != nullptr ? table.line_of[col + c] : (col + c) / table.run;
      const int end = table.line_of != nullptr ? c + 1 : std::min((index + 1) * table.run - col, kBlockCols);
      const TableLine line(panel, index, Codes::kFactor);
      for (; c < end; ++c, codes += Codes::kLineBytes) {
        hwy::Prefetch(codes + kPrefetchBytes);
        WINNOW_UNROLL for (int v = 0; v < TableLine::kVectors; ++v) {
          Write((Codes::At(codes, v * kLanes) - line.zero_points[v]) * line.scales[v], &decoded[c][v * kLanes]);
        }
      }
    }
    MultiplyDecoded(decoded[0], 1, x, col, count, sums);
  }
}

}  // namespace

void MultiplyPanel(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  std::memset(sums, 0, count * sizeof(PanelSums));
  switch (panel.format) {
    case WeightFormat::kBf16:
      return MultiplyPlain<Bf16>(panel, x, count, sums);
    case WeightFormat::kF16:
      return MultiplyPlain<F16>(panel, x, count, sums);
    case WeightFormat::kFp8:
      return (panel.block_scaled ? MultiplyPlain<Fp8> : MultiplyTabled<ByteCodes<Fp8>>)(panel, x, count, sums);
    case WeightFormat::kInt8:
      return MultiplyTabled<ByteCodes<uint8_t>>(panel, x, count, sums);
    case WeightFormat::kInt4:
      return MultiplyTabled<NibbleCodes<false>>(panel, x, count, sums);
    case WeightFormat::kFp4:
      return MultiplyTabled<NibbleCodes<true>>(panel, x, count, sums);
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
