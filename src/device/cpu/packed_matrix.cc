#include "device/cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "device/cpu/vector_kernels.h"

namespace winnow::cpu {
namespace {

constexpr size_t kCacheLine = 64;
constexpr int kLeastRepeat = 16;  // The most lanes in a vector.

// A panel's arrays, one after the other from `start`, which is null to learn only their size.
struct PanelLayout {
  PanelLayout(const MatrixShape& shape, std::byte* start) : panel{shape.encoding.format, shape.cols} {
    const auto take = [&]<typename T>(T*& array, size_t count) {
      array = start == nullptr ? nullptr : reinterpret_cast<T*>(start + bytes);
      bytes += RoundUp(count * sizeof(T), kCacheLine);
    };
    const Encoding& encoding = shape.encoding;
    take(panel.codes, static_cast<size_t>(shape.cols) * kPanelRows * BitsPerWeight(encoding.format) / 8);
    if (!encoding.IsQuantized()) return;

    PanelTable& table = panel.table;
    panel.block_scaled = encoding.HasFp8Blocks(kBlockCols);
    if (panel.block_scaled) {
      table = {.run = kBlockCols, .repeat = kPanelRows};
    } else if (shape.transposed) {
      const int repeat = encoding.scattered ? 1 : std::gcd(encoding.group_cols, kPanelRows);
      table = {std::gcd(encoding.group_rows, kBlockCols), repeat < kLeastRepeat ? 1 : repeat, encoding.scale_type};
    } else {
      table = {encoding.group_cols, 1, encoding.scale_type};
    }
    const size_t entries = static_cast<size_t>(CeilDiv(shape.cols, table.run)) * table.Entries();
    take(table.scales, entries * ScaleBytes(table.scale_type));
    if (encoding.zero_points) take(table.zero_points, entries);
    if (encoding.scattered && !shape.transposed) take(table.line_of, shape.cols);
    if (!panel.block_scaled) take(table.factor, 1);
  }

  Panel panel;
  size_t bytes = 0;
};

// These fill kBlockCols inputs from `col` on with code(output, input within the block, bits).
template <typename Word, typename Code>
void FillPlain(const Panel& panel, int col, Code code) {
  Word* block = reinterpret_cast<Word*>(panel.codes) + ptrdiff_t{col} * kPanelRows;
  for (int r = 0; r < kPanelRows; ++r) {
    for (int c = 0; c < kBlockCols; ++c) block[c * kPanelRows + r] = code(r, c, 8 * sizeof(Word));
  }
}

template <int kBits, typename Code>
void FillPairs(const Panel& panel, int col, Code code) {
  constexpr int kWords = PairWords(kBits);
  uint32_t* block = reinterpret_cast<uint32_t*>(panel.codes) + ptrdiff_t{col} / 2 * kWords;
  for (int r = 0; r < kWords; ++r) {
    for (int c = 0; c < kBlockCols; c += 2) {
      uint32_t word = panel.format == WeightFormat::kFp4 ? kFp4Flip * 0x11111111U : 0;
      for (int n = 0; n < kPanelRows / kWords; ++n) {
        const uint32_t low = code(n * kWords + r, c, kBits);
        const uint32_t high = code(n * kWords + r, c + 1, kBits);
        word ^= (low | high << 16) << n * kBits;
      }
      block[c / 2 * kWords + r] = word;
    }
  }
}

template <typename Code>
void FillBlock(const Panel& panel, int col, const Code& code) {
  const int bits = BitsPerWeight(panel.format);
  if (bits == 16) return FillPlain<uint16_t>(panel, col, code);
  if (panel.format == WeightFormat::kFp8) return FillPlain<uint8_t>(panel, col, code);
  bits == 8 ? FillPairs<8>(panel, col, code) : FillPairs<4>(panel, col, code);
}

struct Entry {
  uint32_t scale_bits;
  int zero_point;
};

// Fills the table with entry(line, output), whose scale is of the encoding's type.
template <typename MakeEntry>
void FillTable(const Panel& panel, const Encoding& encoding, float factor, const MakeEntry& make_entry) {
  const PanelTable& table = panel.table;
  const size_t scale_bytes = ScaleBytes(table.scale_type);
  for (int at = 0; at < CeilDiv(panel.cols, table.run) * table.Entries(); ++at) {
    auto [bits, zero_point] = make_entry(at / table.Entries(), at % table.Entries() * table.repeat);
    if (panel.block_scaled) bits = std::bit_cast<uint32_t>(ScaleValue(encoding.scale_type, bits) * factor);
    std::memcpy(table.scales + at * scale_bytes, &bits, scale_bytes);
    if (table.zero_points != nullptr) table.zero_points[at] = zero_point;
  }
  if (table.factor != nullptr) *table.factor = factor;
}

}  // namespace

void PackPanel(const Panel& panel, const HostMatrix& source, bool transposed, int first) {
  const int last = (transposed ? source.cols : source.rows) - 1;
  const auto output = [=](int r) { return std::min(first + r, last); };
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    if (transposed) {
      FillBlock(panel, col, [=](int r, int c, int bits) { return source.Code(col + c, output(r), bits); });
    } else {
      FillBlock(panel, col, [=](int r, int c, int bits) { return source.Code(output(r), col + c, bits); });
    }
  }
  if (!source.encoding.IsQuantized()) return;

  const PanelTable& table = panel.table;
  if (table.line_of != nullptr) std::copy_n(source.group_of, panel.cols, table.line_of);
  FillTable(panel, source.encoding, source.factor, [&](int line, int r) {
    const int row = transposed ? line * table.run : output(r);
    const int group = table.line_of != nullptr ? line : source.Group(transposed ? output(r) : line * table.run);
    return Entry{source.ScaleBits(row, group), source.ZeroPoint(row, group)};
  });
}

void RandomizePanel(const Panel& panel, const DummyWeights& dummy, uint64_t key, int64_t first_row) {
  for (int col = 0; col < panel.cols; col += kBlockCols) {
    constexpr int kCount = kBlockCols * kPanelRows;
    float block[kBlockCols][kPanelRows];
    for (int c = 0; c < kBlockCols; ++c) {
      RandomNormals(key, first_row * panel.cols + col + c, panel.cols, kPanelRows, block[c]);
    }
    const ptrdiff_t at = ptrdiff_t{col} * kPanelRows;
    if (panel.format == WeightFormat::kBf16) {
      Narrow(block[0], dummy.CodeDeviation(), kCount, reinterpret_cast<Bf16*>(panel.codes) + at);
    } else if (panel.format == WeightFormat::kFp8) {
      Quantize(block[0], dummy.CodeDeviation(), kCount, reinterpret_cast<Fp8*>(panel.codes) + at);
    } else {
      FillBlock(panel, col, [&block, dummy](int r, int c, int /*bits*/) { return dummy.Code(block[c][r]); });
    }
  }
  if (!dummy.encoding.IsQuantized()) return;

  const PanelTable& table = panel.table;
  for (int col = 0; table.line_of != nullptr && col < panel.cols; ++col) table.line_of[col] = col / table.run;
  const Entry entry{dummy.ScaleBits(), dummy.encoding.DefaultZeroPoint()};
  FillTable(panel, dummy.encoding, dummy.Factor(), [&](int /*line*/, int /*output*/) { return entry; });
}

size_t PanelBytes(const MatrixShape& shape) { return PanelLayout(shape, nullptr).bytes; }

Panel PanelOf(const Matrix& matrix, int index, int panel) {
  const size_t before = static_cast<size_t>(index) * PanelCount(matrix.shape) + panel;
  return PanelLayout(matrix.shape, matrix.data + before * PanelBytes(matrix.shape)).panel;
}

size_t PackedBytes(const MatrixShape& shape) {
  WINNOW_CHECK(shape.cols % kBlockCols == 0 && (!shape.gated || shape.rows % (2 * kPanelRows) == 0));
  return RoundUp(PanelBytes(shape) * PanelCount(shape) * shape.count, size_t{256});
}

void Pack(ThreadPool& pool, const Matrix& matrix, int index, const HostMatrix& source, Placement placement) {
  const MatrixShape& shape = matrix.shape;
  WINNOW_CHECK(SourceFits(shape, index, source, placement));
  const int panels = PanelCount(shape) / (shape.gated ? 2 : 1);
  const int first_panel = placement == Placement::kUp ? panels : 0;
  pool.For(panels, int64_t{shape.cols} * kPanelRows, [&](int panel, int /*thread*/) {
    PackPanel(PanelOf(matrix, index, first_panel + panel), source, shape.transposed, panel * kPanelRows);
  });
}

void PackRandom(ThreadPool& pool, const Matrix& matrix, float deviation, uint64_t key) {
  const MatrixShape& shape = matrix.shape;
  const int panels = PanelCount(shape);
  pool.For(shape.count * panels, int64_t{shape.cols} * kPanelRows, [&](int task, int /*thread*/) {
    const int64_t first_row = int64_t{task / panels} * shape.rows + int64_t{task % panels} * kPanelRows;
    RandomizePanel(PanelOf(matrix, task / panels, task % panels), {shape.encoding, deviation}, key, first_row);
  });
}

}  // namespace winnow::cpu
