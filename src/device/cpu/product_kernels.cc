#include "device/cpu/product_kernels.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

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

// A factor for all outputs, and one for each.
struct OneScale {
  float value;
  HWY_INLINE Floats At(ptrdiff_t /*output*/) const { return Splat(value); }
  HWY_INLINE OneScale From(int /*output*/) const { return *this; }
};

struct Scales {
  const float* values;
  HWY_INLINE Floats At(ptrdiff_t output) const { return Read(values + output); }
  HWY_INLINE Scales From(int output) const { return {values + output}; }
};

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
  template <typename Scale>
  HWY_INLINE void AddTo(float* out, ptrdiff_t stride, const Scale& scale) const {
    WINNOW_UNROLL for (int r = 0; r < Rows; ++r) {
      WINNOW_UNROLL for (ptrdiff_t v = 0; v < Vectors; ++v) {
        float* at = out + r * stride + v * kLanes;
        Write(hn::MulAdd(sums[r][v], scale.At(v * kLanes), Read(at)), at);
      }
    }
  }

  Floats sums[Rows][Vectors];
};

template <typename T>
HWY_INLINE void Decode(const T* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) Write(Read(from + i), to + i);
}

// The weights of up to kBlockCols inputs, but for a scale. A line has one input's.
template <typename Value, typename Scale>
struct Run {
  const Value* lines;  // [depth, kPanelRows]
  int col;             // The first input.
  int depth;           // A multiple of kLeastDepth.
  Scale scale;
};

constexpr int kLeastDepth = 16;

// Asks for what lies ahead of the codes of a line, since the hardware's prefetcher stops at the end of each page.
template <int kLineBytes>
HWY_INLINE void PrefetchAhead(const std::byte* codes, ptrdiff_t line) {
  constexpr int kAheadBytes = std::max(kBlockCols * kLineBytes, 4096);
  for (int i = 0; i < kLineBytes; i += 64) hwy::Prefetch(codes + kAheadBytes + line * kLineBytes + i);
}

// sums[i] += run x[i], for `count` inputs, at most Inputs. The run was read from `codes`, of kLineBytes a line.
template <int Inputs, int kLineBytes, typename Value, typename Scale>
void MultiplyInRegisters(const Run<Value, Scale>& run, const std::byte* codes, const Bf16* const* x, int count,
                         PanelSums* sums) {
  if constexpr (Inputs > 1) {
    if (count < Inputs) return MultiplyInRegisters<Inputs - 1, kLineBytes>(run, codes, x, count, sums);
  }
  HWY_ALIGN float inputs[Inputs][kBlockCols];
  for (int i = 0; i < Inputs; ++i) {
    Decode(x[i] + run.col, run.depth, inputs[i]);
    hwy::Prefetch(x[i] + run.col + kBlockCols);
    hwy::Prefetch(x[i] + run.col + kBlockCols + kBlockCols / 2);
  }
  constexpr int kVectors = TileVectors(Inputs);
  for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    Tile<Inputs, kVectors> tile;
    for (ptrdiff_t c = 0; c < run.depth; ++c) {
      PrefetchAhead<kLineBytes>(codes, c);
      tile.AddOuterProduct(&inputs[0][c], kBlockCols, run.lines + c * kPanelRows + row);
    }
    tile.AddTo(&sums[0][row], kPanelRows, run.scale.From(row));
  }
}

// The same for any number of inputs.
template <typename Scale>
void MultiplyDecoded(const Run<float, Scale>& run, const Bf16* const* x, int count, PanelSums* sums) {
  for (int i = 0; i < count; i += kTileInputs) {
    MultiplyInRegisters<kTileInputs, 0>(run, nullptr, x + i, count - i, sums + i);
  }
}

// Few inputs decode the values in registers, and many share a decoded copy. Decoding is exact, so the sums agree.
template <int kLineBytes, typename Value, typename Scale>
HWY_INLINE void Multiply(const Run<Value, Scale>& run, const std::byte* codes, const Bf16* const* x, int count,
                         PanelSums* sums) {
  if (count <= kTileInputs) return MultiplyInRegisters<kTileInputs, kLineBytes>(run, codes, x, count, sums);
  HWY_ALIGN float decoded[kBlockCols][kPanelRows];
  for (ptrdiff_t c = 0; c < run.depth; ++c) {
    PrefetchAhead<kLineBytes>(codes, c);
    Decode(run.lines + c * kPanelRows, kPanelRows, decoded[c]);
  }
  MultiplyDecoded(Run<float, Scale>{decoded[0], run.col, run.depth, run.scale}, x, count, sums);
}

// For codes that Read turns into weights, but for one scale to a block.
template <typename Code>
void MultiplyPlain(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  constexpr int kLineBytes = kPanelRows * sizeof(Code);
  const auto* scales = reinterpret_cast<const float*>(panel.table.scales);
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    const std::byte* codes = panel.codes + ptrdiff_t{col} * kLineBytes;
    const float scale = std::is_same_v<Code, Fp8> ? scales[col / kBlockCols] * kFp8ReadFactor : 1;
    Multiply<kLineBytes>(Run<Code, OneScale>{reinterpret_cast<const Code*>(codes), col, kBlockCols, {scale}}, codes, x,
                         count, sums);
  }
}

// Quantised codes. Expand turns one line into values that Read takes, which are its weights over the scale and kFactor.
struct Fp8Codes {
  using Value = Fp8;
  static constexpr int kLineBytes = kPanelRows;
  static constexpr float kFactor = kFp8ReadFactor;

  static HWY_INLINE void Expand(const uint8_t* line, const uint8_t* /*zero_points*/, Value* values) {
    std::memcpy(values, line, kLineBytes);
  }
};

struct Int8Codes {
  using Value = int16_t;
  static constexpr int kLineBytes = kPanelRows;
  static constexpr float kFactor = 1;

  static HWY_INLINE void Expand(const uint8_t* line, const uint8_t* zero_points, Value* values) {
    const hn::CappedTag<int16_t, kPanelRows> halves;
    const auto widen = [&](const uint8_t* from) HWY_ATTR {
      return hn::PromoteTo(halves, hn::LoadU(hn::Rebind<uint8_t, decltype(halves)>(), from));
    };
    WINNOW_UNROLL for (size_t i = 0; i < kPanelRows; i += hn::MaxLanes(halves)) {
      hn::StoreU(widen(line + i) - widen(zero_points + i), halves, values + i);
    }
  }
};

template <bool kFloat>
struct NibbleCodes {
  using Value = int8_t;
  static constexpr int kLineBytes = kPanelRows / 2;
  static constexpr float kFactor = kFloat ? 0.5F : 1;

  static HWY_INLINE void Expand(const uint8_t* line, const uint8_t* zero_points, Value* values) {
    WINNOW_UNROLL for (size_t i = 0; i < kLineBytes; i += hn::MaxLanes(kBytes)) {
      const Bytes pairs = hn::LoadU(kBytes, line + i);
      Store(pairs & hn::Set(kBytes, 0xF), zero_points + i, values + i);
      Store(hn::ShiftRight<4>(pairs), zero_points + kLineBytes + i, values + kLineBytes + i);
    }
  }

 private:
  static constexpr hn::CappedTag<uint8_t, kLineBytes> kBytes{};
  using Bytes = hn::Vec<hn::CappedTag<uint8_t, kLineBytes>>;

  static HWY_INLINE void Store(Bytes codes, const uint8_t* zero_points, Value* to) {
    hn::StoreU(kFloat ? Doubled(codes) : codes - hn::LoadU(kBytes, zero_points), kBytes,
               reinterpret_cast<uint8_t*>(to));
  }

  static HWY_INLINE Bytes Doubled(Bytes codes) {
    alignas(16) static constexpr int8_t kValues[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
#if HWY_TARGET == HWY_SCALAR
    return hn::Set(kBytes, kValues[hn::GetLane(codes)]);
#else
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, reinterpret_cast<const uint8_t*>(kValues)), codes);
#endif
  }
};

// One line of a PanelTable at a time, with an entry for every output.
class TableLine {
 public:
  HWY_INLINE TableLine(const Panel& panel, float factor) : table_(panel.table), factor_(factor * *table_.factor) {
    std::memset(zero_points, Encoding{panel.format}.DefaultZeroPoint(), kPanelRows);
  }

  HWY_INLINE void MoveTo(int line) {
    if (std::exchange(line_, line) == line) return;
    const ptrdiff_t first = ptrdiff_t{line} * table_.Entries();
    if (table_.scale_type == ScaleType::kF32) ReadScales<float>(first);
    if (table_.scale_type == ScaleType::kBf16) ReadScales<Bf16>(first);
    if (table_.scale_type == ScaleType::kF16) ReadScales<F16>(first);
    if (table_.scale_type == ScaleType::kFp8) ReadScales<Fp8>(first);
    if (table_.zero_points == nullptr) return;
    if (table_.repeat == 1) std::memcpy(zero_points, table_.zero_points + first, kPanelRows);
    for (int row = 0; row < kPanelRows && table_.repeat > 1; row += table_.repeat) {
      std::memset(zero_points + row, table_.zero_points[first + row / table_.repeat], table_.repeat);
    }
  }

  HWY_ALIGN float scales[kPanelRows];
  HWY_ALIGN uint8_t zero_points[kPanelRows];

 private:
  template <typename T>
  HWY_INLINE void ReadScales(ptrdiff_t first) {
    const T* entries = reinterpret_cast<const T*>(table_.scales) + first;
    hwy::Prefetch(entries + 8 * kPanelRows);
    if (table_.repeat == 1) {
      const Floats factor = Splat(std::is_same_v<T, Fp8> ? factor_ * kFp8ReadFactor : factor_);
      WINNOW_UNROLL for (int row = 0; row < kPanelRows; row += kLanes)
          Write(Read(entries + row) * factor, scales + row);
      return;
    }
    for (int row = 0; row < kPanelRows; ++entries) {
      const Floats scale = Splat(Value(*entries) * factor_);
      for (const int end = row + table_.repeat; row < end; row += kLanes) Write(scale, scales + row);
    }
  }

  static HWY_INLINE float Value(float entry) { return entry; }
  template <typename T>
  static HWY_INLINE float Value(T entry) {
    return ToFloat(entry);
  }

  const PanelTable table_;
  const float factor_;
  int line_ = -1;
};

// For codes with a scale for each output and group of inputs, where the groups are long enough to apply it to their
// sums.
template <typename Codes>
void MultiplyGrouped(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  const int group = panel.table.run;
  const int depth = std::gcd(group, kBlockCols);
  TableLine line(panel, Codes::kFactor);
  HWY_ALIGN typename Codes::Value values[kBlockCols][kPanelRows];
  for (int col = 0; col < panel.cols; col += depth) {
    line.MoveTo(col / group);
    const std::byte* codes = panel.codes + ptrdiff_t{col} * Codes::kLineBytes;
    for (ptrdiff_t c = 0; c < depth; ++c) {
      Codes::Expand(reinterpret_cast<const uint8_t*>(codes) + c * Codes::kLineBytes, line.zero_points, values[c]);
    }
    Multiply<Codes::kLineBytes>(Run<typename Codes::Value, Scales>{values[0], col, depth, {line.scales}}, codes, x,
                                count, sums);
  }
}

// For any others, whose scales are applied to each weight.
template <typename Codes>
void MultiplyScattered(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  const PanelTable& table = panel.table;
  TableLine line(panel, Codes::kFactor);
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    HWY_ALIGN float decoded[kBlockCols][kPanelRows];
    for (int c = 0; c < kBlockCols; ++c) {
      line.MoveTo(table.line_of != nullptr ? table.line_of[col + c] : (col + c) / table.run);
      PrefetchAhead<Codes::kLineBytes>(panel.codes, col + c);
      HWY_ALIGN typename Codes::Value values[kPanelRows];
      Codes::Expand(reinterpret_cast<const uint8_t*>(panel.codes) + ptrdiff_t{col + c} * Codes::kLineBytes,
                    line.zero_points, values);
      WINNOW_UNROLL for (int row = 0; row < kPanelRows; row += kLanes) {
        Write(Read(values + row) * Read(line.scales + row), &decoded[c][row]);
      }
    }
    MultiplyDecoded(Run<float, OneScale>{decoded[0], col, kBlockCols, {1}}, x, count, sums);
  }
}

template <typename Codes>
void MultiplyTabled(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  const bool grouped = panel.table.line_of == nullptr && panel.table.run % kLeastDepth == 0;
  (grouped ? MultiplyGrouped<Codes> : MultiplyScattered<Codes>)(panel, x, count, sums);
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
      return (panel.block_scaled ? MultiplyPlain<Fp8> : MultiplyTabled<Fp8Codes>)(panel, x, count, sums);
    case WeightFormat::kInt8:
      return MultiplyTabled<Int8Codes>(panel, x, count, sums);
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
    tile.AddTo(sums + i, kLatentDim, OneScale{1});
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
