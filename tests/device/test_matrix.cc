#include "device/test_matrix.h"

#include <cmath>

#include "base/random.h"

namespace winnow::test {
namespace {

constexpr int kScaleBlock = 128;

float Deviation(const TestMatrix& matrix) { return 1 / std::sqrt(static_cast<float>(matrix.shape.cols)); }

float Normal(const TestMatrix& matrix, int index, int row, int col) {
  return RandomNormal(matrix.key, (int64_t{index} * matrix.shape.rows + row) * matrix.shape.cols + col);
}

// Where a matrix, or the gate or up half of one, lies in the stored matrix that it is loaded from.
struct Window {
  Window(const TestMatrix& matrix, int index, int half)
      : transposed(matrix.source == TestMatrix::Source::kTransposedWindows),
        outputs(matrix.shape.gated ? matrix.shape.rows / 2 : matrix.shape.rows),
        first_row(static_cast<int>((matrix.key + index + half) % 2) * 64),
        first_col(static_cast<int>((matrix.key + index) / 2 % 2) * 64),
        key(DeriveKey(matrix.key, 2 * index + half)),
        varied(matrix.source != TestMatrix::Source::kRandomize),
        unit(Deviation(matrix) / 128) {}

  int StoredRow(int output, int input) const { return first_row + (transposed ? input : output); }
  int StoredCol(int output, int input) const { return first_col + (transposed ? output : input); }

  float BlockScale(int block_row, int block_col) const {
    return varied ? unit * (1 + 0.2F * RandomNormal(key, block_row * 1000 + block_col)) : unit;
  }

  bool transposed;
  int outputs;
  int first_row;
  int first_col;
  uint64_t key;
  bool varied;
  float unit;
};

void WriteWindow(Device& device, const TestMatrix& matrix, std::byte* to, int index, int half) {
  const MatrixShape& shape = matrix.shape;
  const Window window(matrix, index, half);
  HostMatrix source{.format = shape.format,
                    .rows = window.transposed ? shape.cols : window.outputs,
                    .cols = window.transposed ? window.outputs : shape.cols,
                    .first_row = window.first_row,
                    .first_col = window.first_col,
                    .block_rows = kScaleBlock,
                    .block_cols = kScaleBlock};
  source.stored_cols = source.cols + 2 * source.first_col;
  const int stored_rows = source.first_row + source.rows;

  auto codes = Poisoned<std::byte>(1 + stored_rows * source.StoredRowBytes());
  source.codes = &codes[1];
  const float deviation = Deviation(matrix);
  for (int r = 0; r < window.outputs; ++r) {
    for (int c = 0; c < shape.cols; ++c) {
      const float normal = Normal(matrix, index, half * window.outputs + r, c);
      const size_t at = static_cast<size_t>(window.StoredRow(r, c)) * source.stored_cols + window.StoredCol(r, c);
      if (shape.format == WeightFormat::kFp8) {
        codes[1 + at] = std::byte{ToFp8(normal * 128).bits};
      } else {
        const Bf16 value = ToBf16(normal * deviation);
        std::memcpy(&codes[1 + 2 * at], &value, sizeof value);
      }
    }
  }

  Floats scales;
  for (int r = 0; r < CeilDiv(stored_rows, kScaleBlock); ++r) {
    for (int c = 0; c < CeilDiv(source.stored_cols, kScaleBlock); ++c) scales.push_back(window.BlockScale(r, c));
  }
  if (shape.format == WeightFormat::kFp8) source.scales = scales.data();

  Placement placement = window.transposed ? Placement::kTransposed : Placement::kWhole;
  if (shape.gated) placement = half == 0 ? Placement::kGate : Placement::kUp;
  device.WriteMatrix({shape, to}, index, source, placement);
}

}  // namespace

Floats TestMatrix::Values(int index) const {
  Floats values;
  const float deviation = Deviation(*this);
  for (int half = 0; half < (shape.gated ? 2 : 1); ++half) {
    const Window window(*this, index, half);
    for (int r = 0; r < window.outputs; ++r) {
      for (int c = 0; c < shape.cols; ++c) {
        const float normal = Normal(*this, index, half * window.outputs + r, c);
        values.push_back(shape.format == WeightFormat::kBf16
                             ? ToFloat(ToBf16(normal * deviation))
                             : ToFloat(ToFp8(normal * 128)) * window.BlockScale(window.StoredRow(r, c) / kScaleBlock,
                                                                                window.StoredCol(r, c) / kScaleBlock));
      }
    }
  }
  return values;
}

void TestMatrix::Load(Device& device, std::byte* to) const {
  if (source == Source::kRandomize) {
    device.Randomize({shape, to}, Deviation(*this), key);
    return;
  }
  device.Fill(to, 0xFF, device.MatrixBytes(shape));
  for (int index = 0; index < shape.count; ++index) {
    for (int half = 0; half < (shape.gated ? 2 : 1); ++half) WriteWindow(device, *this, to, index, half);
  }
}

Doubles Product(const Floats& weights, const Doubles& x) {
  Doubles out(weights.size() / x.size());
  for (size_t r = 0; r < out.size(); ++r) {
    double sum = 0;
    for (size_t c = 0; c < x.size(); ++c) sum += weights[r * x.size() + c] * x[c];
    out[r] = sum;
  }
  return out;
}

}  // namespace winnow::test
