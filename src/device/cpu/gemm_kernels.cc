#include "device/cpu/gemm_kernels.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/gemm_kernels.cc"
#include <hwy/foreach_target.h>

#include "device/cpu/lines-inl.h"
#include "device/cpu/simd-inl.h"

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

template <int Rows, int Vectors, typename Lane = float>
struct Tile {
  using Vector = hn::Vec<Tag<Lane>>;

  HWY_INLINE Tile() {
    WINNOW_UNROLL for (int r = 0; r < Rows; ++r) {
      WINNOW_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::Zero(Tag<Lane>());
    }
  }

  // sums[r] += column[r * stride] * the line's values from `first` on
  template <typename Line>
  HWY_INLINE void AddOuterProduct(const Lane* column, ptrdiff_t stride, const Line& line, int first) {
    // The registers left beside the sums hold only the shorter side of the GEMM.
    constexpr int kHeld = Rows > Vectors ? Vectors : 1;
    WINNOW_UNROLL for (int start = 0; start < Vectors; start += kHeld) {
      Vector values[kHeld];
      WINNOW_UNROLL for (int v = 0; v < kHeld; ++v) values[v] = line.At(first + (start + v) * kLanes);
      WINNOW_UNROLL for (int r = 0; r < Rows; ++r) {
        WINNOW_UNROLL for (int v = 0; v < kHeld; ++v) {
          sums[r][start + v] = AddProducts(hn::Set(Tag<Lane>(), column[r * stride]), values[v], sums[r][start + v]);
        }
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

  Vector sums[Rows][Vectors];
};

template <typename T>
HWY_INLINE void Decode(const T* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) Write(Read(from + i), to + i);
}

// So far ahead weights are asked for, since the hardware's prefetcher stops at the end of each page.
constexpr int kAheadBytes = 4096;

// How a line looks once its vectors have been stored.
template <typename Line>
using DecodedLine = std::conditional_t<Line::kInputs == 1, PlainLine<float>, PairLine<16>>;

// The weights of up to kBlockCols inputs.
template <typename Line, typename Scale>
struct Run {
  const std::byte* codes;  // [Lines(), Line::kBytes]
  int first;               // Its first input, within their block.
  int depth;               // A multiple of kLeastDepth.
  Scale scale;
  const float* zeros = nullptr;  // [kPanelRows] For pairs.

  HWY_INLINE int Lines() const { return depth / Line::kInputs; }

  HWY_INLINE Line Fetch(ptrdiff_t index) const {
    const std::byte* line = codes + index * Line::kBytes;
    if constexpr (!std::is_same_v<Line, DecodedLine<Line>>) {
      constexpr int kAhead = std::max(kBlockCols / Line::kInputs * Line::kBytes, kAheadBytes);
      for (int i = 0; i < Line::kBytes; i += 64) hwy::Prefetch(line + kAhead + i);
    }
    return {line};
  }
};

template <typename Line>
HWY_INLINE const std::byte* CodesFrom(const Panel& panel, ptrdiff_t col) {
  return panel.codes + col * (Line::kBytes / Line::kInputs);
}

template <typename Line>
using BlockFor = InputBlock<typename Line::Lane>;

// Some columns of `count` vectors, which are either plain or prepared.
struct Operand {
  const Bf16* const* plain;
  const std::byte* const* prepared;
  int count;
  int first_col;
  int end_col;

  // The block at `col` of each, in `room` unless they already lie together.
  template <typename Block>
  HWY_INLINE const Block* Take(int col, Block* room) const {
    for (int i = 0; i < count; ++i) {
      if (plain != nullptr) {
        room[i].Take(plain[i] + col);
        hwy::Prefetch(plain[i] + col + kBlockCols);
        hwy::Prefetch(plain[i] + col + kBlockCols + kBlockCols / 2);
        continue;
      }
      const Block* block = reinterpret_cast<const Block*>(prepared[i]) + col / kBlockCols;
      for (size_t at = 0; at < sizeof(Block); at += 64)
        hwy::Prefetch(reinterpret_cast<const std::byte*>(block + 2) + at);
      if (count == 1) return block;
      room[i] = *block;
    }
    return room;
  }
};

// sums[i] += run x[i], for that many inputs.
template <int Inputs, typename Line, typename Scale>
HWY_INLINE void MultiplyTile(const Run<Line, Scale>& run, const BlockFor<Line>* x, PanelSums* sums) {
  constexpr int kVectors = TileVectors(Inputs);
  constexpr ptrdiff_t kStride = sizeof(*x) / sizeof(x->lanes[0]);
  const auto* column = reinterpret_cast<const typename Line::Lane*>(x) + run.first / Line::kInputs;
#pragma GCC unroll 2  // A line's shifts are then constants, where the inputs are few.
  for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    Tile<Inputs, kVectors, typename Line::Lane> tile;
    for (ptrdiff_t c = 0; c < run.Lines(); ++c) {
      tile.AddOuterProduct(column + c, kStride, Stretch<kVectors * kLanes>(run.Fetch(c), row), row);
    }
    if constexpr (Line::kInputs == 2) {
      Tile<Inputs, kVectors> restored;
      WINNOW_UNROLL for (int i = 0; i < Inputs; ++i) {
        WINNOW_UNROLL for (ptrdiff_t v = 0; v < kVectors; ++v) {
          restored.sums[i][v] = x[i].Restore(tile.sums[i][v], Read(run.zeros + row + v * kLanes), run.first, run.depth);
        }
      }
      restored.AddTo(&sums[0][row], kPanelRows, run.scale.From(row));
    } else {
      tile.AddTo(&sums[0][row], kPanelRows, run.scale.From(row));
    }
  }
}

// The same for `count` inputs, at most Inputs.
template <int Inputs = kTileInputs, typename Line, typename Scale>
void MultiplyInRegisters(const Run<Line, Scale>& run, const BlockFor<Line>* x, int count, PanelSums* sums) {
  if constexpr (Inputs > 1) {
    if (count < Inputs) return MultiplyInRegisters<Inputs - 1>(run, x, count, sums);
  }
  MultiplyTile<Inputs>(run, x, sums);
}

// The same for any number.
template <typename Line, typename Scale>
void MultiplyDecoded(const Run<Line, Scale>& run, const BlockFor<Line>* x, int count, PanelSums* sums) {
  for (int i = 0; i < count; i += kTileInputs) MultiplyInRegisters(run, x + i, count - i, sums + i);
}

// Few inputs decode the values in registers, and many share a decoded copy. Decoding is exact, so the sums agree.
template <typename Line, typename Scale>
HWY_INLINE void Multiply(const Run<Line, Scale>& run, const BlockFor<Line>* x, int count, PanelSums* sums) {
  if (count == 1) return MultiplyTile<1>(run, x, sums);  // A call would cost a good part of a short run.
  if (count <= kTileInputs) return MultiplyInRegisters(run, x, count, sums);
  using Lane = typename Line::Lane;
  HWY_ALIGN Lane block[kBlockCols / Line::kInputs][kPanelRows];
  for (int c = 0; c < run.Lines(); ++c) {
    const Line line = run.Fetch(c);
    WINNOW_UNROLL for (int row = 0; row < kPanelRows; row += kLanes) {
      hn::Store(line.At(row), Tag<Lane>(), &block[c][row]);
    }
  }
  const auto* decoded = reinterpret_cast<const std::byte*>(block);
  MultiplyDecoded(Run<DecodedLine<Line>, Scale>{decoded, run.first, run.depth, run.scale, run.zeros}, x, count, sums);
}

// For codes that Read turns into weights, but for one scale to a block.
template <typename Code>
void MultiplyPlain(const Panel& panel, const Operand& x, PanelSums* sums) {
  using Line = PlainLine<Code>;
  const auto* scales = reinterpret_cast<const float*>(panel.table.scales);
  BlockFor<Line> room[kMaxPanelInputs];
  for (int col = x.first_col; col < x.end_col; col += kBlockCols) {
    const float scale = std::is_same_v<Code, Fp8> ? scales[col / kBlockCols] * Line::kFactor : 1;
    Multiply(Run<Line, OneScale>{CodesFrom<Line>(panel, col), 0, kBlockCols, {scale}}, x.Take(col, room), x.count,
             sums);
  }
}

// One line of a PanelTable at a time, with an entry for every output.
template <typename Line>
class TableLine {
 public:
  HWY_INLINE explicit TableLine(const Panel& panel) : table_(panel.table), factor_(Line::kFactor * *table_.factor) {
    const auto zero_point = static_cast<float>(Encoding{panel.format}.DefaultZeroPoint());
    std::ranges::fill(zeros, zero_point + Line::kOffset);
  }

  HWY_INLINE void MoveTo(int line) {
    if (std::exchange(line_, line) == line) return;
    const ptrdiff_t first = ptrdiff_t{line} * table_.Entries();
    if (table_.scale_type == ScaleType::kF32) ReadScales<float>(first);
    if (table_.scale_type == ScaleType::kBf16) ReadScales<Bf16>(first);
    if (table_.scale_type == ScaleType::kF16) ReadScales<F16>(first);
    if (table_.scale_type == ScaleType::kFp8) ReadScales<Fp8>(first);
    if (table_.scale_type == ScaleType::kE8m0) ReadScales<E8m0>(first);
    if (table_.zero_points == nullptr) return;
    for (int row = 0; row < kPanelRows; row += kLanes) {
      const uint8_t* entry = table_.zero_points + first + (table_.repeat == 1 ? row : row / table_.repeat);
      Write(table_.repeat == 1 ? Read(entry) : Splat(*entry), zeros + row);
    }
  }

  HWY_ALIGN float scales[kPanelRows];
  HWY_ALIGN float zeros[kPanelRows];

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
template <typename Line>
void MultiplyGrouped(const Panel& panel, const Operand& x, PanelSums* sums) {
  const int group = panel.table.run;
  const int depth = std::gcd(group, kBlockCols);
  TableLine<Line> entries(panel);
  BlockFor<Line> room[kMaxPanelInputs];
  const BlockFor<Line>* inputs = room;
  for (int line = x.first_col / group, col = x.first_col; col < x.end_col; ++line) {
    entries.MoveTo(line);
    for (const int end = std::min((line + 1) * group, x.end_col); col < end; col += depth) {
      const int first = col % kBlockCols;
      if (first == 0) inputs = x.Take(col, room);
      const Run<Line, Scales> run{CodesFrom<Line>(panel, col), first, depth, {entries.scales}, entries.zeros};
      Multiply(run, inputs, x.count, sums);
    }
  }
}

// For any others, whose scales are applied to each weight.
template <typename Line>
void MultiplyScattered(const Panel& panel, const Operand& x, PanelSums* sums) {
  TableLine<Line> entries(panel);
  for (int col = x.first_col; col < x.end_col; col += kBlockCols) {
    const Run<Line, Scales> run{CodesFrom<Line>(panel, col), 0, kBlockCols, {entries.scales}};
    HWY_ALIGN float block[kBlockCols][kPanelRows];
    for (int c = 0; c < kBlockCols; ++c) {
      entries.MoveTo(panel.table.Line(col + c));
      const Line line = run.Fetch(c / Line::kInputs);
      WINNOW_UNROLL for (int row = 0; row < kPanelRows; row += kLanes) {
        if constexpr (Line::kInputs == 2) {
          const Floats codes = hn::ConvertTo(kF, hn::ShiftRightSame(line.At(row), c % 2 * 16) & hn::Set(kI, 0xFFFF));
          Write((codes - Read(entries.zeros + row)) * run.scale.At(row), &block[c][row]);
        } else {
          Write(line.At(row) * run.scale.At(row), &block[c][row]);
        }
      }
    }
    const auto* decoded = reinterpret_cast<const std::byte*>(block);
    InputBlock<float> room[kMaxPanelInputs];
    MultiplyDecoded(Run<PlainLine<float>, OneScale>{decoded, 0, kBlockCols, {1}}, x.Take(col, room), x.count, sums);
  }
}

template <typename Line>
void MultiplyTabled(const Panel& panel, const Operand& x, PanelSums* sums) {
  (panel.table.HasRuns() ? MultiplyGrouped<Line> : MultiplyScattered<Line>)(panel, x, sums);
}

void MultiplyColumns(const Panel& panel, const Operand& x, PanelSums* sums) {
  std::memset(sums, 0, x.count * sizeof(PanelSums));
  switch (panel.format) {
    case WeightFormat::kBf16:
      return MultiplyPlain<Bf16>(panel, x, sums);
    case WeightFormat::kF16:
      return MultiplyPlain<F16>(panel, x, sums);
    case WeightFormat::kFp8:
      return (panel.block_scaled ? MultiplyPlain<Fp8> : MultiplyTabled<PlainLine<Fp8>>)(panel, x, sums);
    case WeightFormat::kInt8:
      return MultiplyTabled<PairLine<8>>(panel, x, sums);
    case WeightFormat::kInt4:
      return MultiplyTabled<PairLine<4>>(panel, x, sums);
    case WeightFormat::kFp4:
      return MultiplyTabled<Fp4Line>(panel, x, sums);
  }
}

}  // namespace

void MultiplyPanel(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums) {
  MultiplyColumns(panel, {x, nullptr, count, 0, panel.cols}, sums);
}

void MultiplyPrepared(const Panel& panel, const std::byte* const* x, int count, PanelSums* sums) {
  const int split = SplitCols(panel);
  MultiplyColumns(panel, {nullptr, x, count, 0, split}, sums);
  HWY_ALIGN PanelSums part[kMaxPanelInputs];
  for (int col = split; col < panel.cols; col += split) {
    MultiplyColumns(panel, {nullptr, x, count, col, std::min(col + split, panel.cols)}, part);
    for (int i = 0; i < count; ++i) {
      for (int row = 0; row < kPanelRows; row += kLanes)
        Write(Read(sums[i] + row) + Read(part[i] + row), sums[i] + row);
    }
  }
}

bool HasFusedMultiplyAdd() { return HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128; }

int32_t ReadStream(const std::byte* data, size_t bytes) {
  Ints digest = hn::Zero(kI);
  for (const std::byte* line = data; line < data + bytes; line += 64) {
    hwy::Prefetch(line + kAheadBytes);
    for (int i = 0; i < 16; i += kLanes) digest = digest ^ hn::LoadU(kI, reinterpret_cast<const int32_t*>(line) + i);
  }
  return hn::GetLane(hn::SumOfLanes(kI, digest));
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
    for (int s = 0; s < count; ++s) tile.AddOuterProduct(weights + s, stride, PlainLine<Bf16>{keys[s]}, i);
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
      for (int i = 0; i < kIndexDim; ++i)
        dots.AddOuterProduct(&keys[0][i], kIndexDim, PlainLine<float>{queries.values[i]}, head);
      WINNOW_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats weights = Read(&queries.weights[head + v * kLanes]);
        WINNOW_UNROLL for (int s = 0; s < kKeys; ++s) {
          totals.sums[s][0] = hn::MulAdd(hn::Max(dots.sums[s][v], hn::Zero(kF)), weights, totals.sums[s][0]);
        }
      }
    }
    for (int s = 0; s < std::min(kKeys, count - first); ++s) {
      const float score = SumLanes(totals.sums[s][0]) * kFp8ReadFactor * page.scales[first + s];
      scores[first + s] = std::isnan(score) ? INFINITY : score;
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

HWY_EXPORT(MultiplyPrepared);
void MultiplyPrepared(const Panel& panel, const std::byte* const* x, int count, PanelSums* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyPrepared)(panel, x, count, sums);
}

HWY_EXPORT(HasFusedMultiplyAdd);
bool HasFusedMultiplyAdd() { return HWY_DYNAMIC_DISPATCH(HasFusedMultiplyAdd)(); }

HWY_EXPORT(ReadStream);
int32_t ReadStream(const std::byte* data, size_t bytes) { return HWY_DYNAMIC_DISPATCH(ReadStream)(data, bytes); }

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
