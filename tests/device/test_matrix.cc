#include "device/test_matrix.h"

#include <fmt/core.h>

#include <cmath>

#include "base/random.h"
#include "device/dummy.h"

namespace winnow::test {
namespace {

float Deviation(const TestMatrix& matrix) { return 1 / std::sqrt(static_cast<float>(matrix.shape.cols)); }

// A matrix, or the gate or up half of one, as a checkpoint holds it. Rows and columns are those of the source.
class Window {
 public:
  Window(const TestMatrix& matrix, int index, int half)
      : matrix_(matrix),
        shape_(matrix.shape),
        encoding_(shape_.encoding),
        dummy_{encoding_, Deviation(matrix)},
        outputs_(shape_.gated ? shape_.rows / 2 : shape_.rows),
        first_output_(int64_t{index} * shape_.rows + int64_t{half} * outputs_),
        rows_(shape_.transposed ? shape_.cols : outputs_),
        cols_(shape_.transposed ? outputs_ : shape_.cols),
        first_row_(encoding_.HasFp8Blocks(128) ? static_cast<int>((matrix.key + index + half) % 2) * 64 : 0),
        groups_(CeilDiv(cols_, encoding_.group_cols)),
        key_(DeriveKey(matrix.key, 2 * index + half)),
        varied_(matrix.source != TestMatrix::Source::kRandomize) {}

  void AppendValues(Floats& values) const {
    for (int output = 0; output < outputs_; ++output) {
      for (int input = 0; input < shape_.cols; ++input) {
        values.push_back(shape_.transposed ? Value(input, output) : Value(output, input));
      }
    }
  }

  // The arrays start at odd addresses, and their lines are followed by poison.
  void Write(Device& device, const Matrix& to, int index, Placement placement) const {
    const size_t bits = BitsPerWeight(encoding_.format);
    const size_t stride = cols_ * bits / 8 + 3;
    auto codes = Poisoned<uint8_t>(1 + rows_ * stride);
    for (int row = 0; row < rows_; ++row) {
      for (int col = 0; col < cols_; col += bits == 4 ? 2 : 1) {
        const uint32_t word = Code(row, col) | (bits == 4 ? Code(row, col + 1) << 4 : 0);
        std::memcpy(&codes[1 + row * stride + col * bits / 8], &word, bits == 16 ? 2 : 1);
      }
    }

    const size_t scale_bytes = ScaleBytes(encoding_.scale_type);
    const size_t lines = encoding_.IsQuantized() ? CeilDiv(first_row_ + rows_, encoding_.group_rows) : 0;
    auto scales = Poisoned<uint8_t>(1 + lines * (groups_ + 1) * scale_bytes);
    auto zero_points = Poisoned<uint8_t>(lines * (groups_ + 1));
    for (size_t i = 0; i < lines * groups_; ++i) {
      const size_t at = i + i / groups_;
      const uint32_t scale = ScaleBits(i);
      std::memcpy(&scales[1 + at * scale_bytes], &scale, scale_bytes);
      if (encoding_.zero_points) zero_points[at] = ZeroPoint(i);
    }
    Ints group_of(cols_);
    for (int col = 0; col < cols_; ++col) group_of[col] = Group(col);

    const auto odd = [](const auto& bytes) { return reinterpret_cast<const std::byte*>(bytes.data()) + 1; };
    device.WriteMatrix(to, index,
                       {encoding_, rows_, cols_, odd(codes), stride, odd(scales), zero_points.data(), group_of.data(),
                        groups_ + 1, Factor(), first_row_},
                       placement);
  }

 private:
  uint32_t Code(int row, int col) const {
    const int64_t output = first_output_ + (shape_.transposed ? col : row);
    return dummy_.Code(RandomNormal(matrix_.key, output * shape_.cols + (shape_.transposed ? row : col)));
  }

  int Group(int col) const {
    return encoding_.scattered ? static_cast<int>(RandomBits(key_, col) % groups_) : col / encoding_.group_cols;
  }

  // F16 scales are negative now and then, as AutoRound's are.
  uint32_t ScaleBits(size_t entry) const {
    if (!varied_) return dummy_.ScaleBits();
    if (encoding_.scale_type == ScaleType::kE8m0) return dummy_.ScaleBits() - 1 + RandomBits(key_, entry) % 3;
    const float scale = ScaleValue(encoding_.scale_type, dummy_.ScaleBits()) * (1 + 0.2F * RandomNormal(key_, entry));
    if (encoding_.scale_type == ScaleType::kF32) return std::bit_cast<uint32_t>(scale);
    if (encoding_.scale_type == ScaleType::kF16) return ToF16(entry % 3 == 0 ? -scale : scale).bits;
    return encoding_.scale_type == ScaleType::kBf16 ? ToBf16(scale).bits : ToFp8(scale).bits;
  }

  int ZeroPoint(size_t entry) const {
    const int shift = varied_ && encoding_.zero_points ? static_cast<int>(RandomBits(key_ + 1, entry) % 5) - 2 : 0;
    return encoding_.DefaultZeroPoint() + shift;
  }

  float Factor() const {
    const bool varies = varied_ && encoding_.scale_type == ScaleType::kFp8;
    return dummy_.Factor() * (varies ? 1 + 0.2F * RandomNormal(key_ + 2, 0) : 1);
  }

  float Value(int row, int col) const {
    const uint32_t code = Code(row, col);
    if (encoding_.format == WeightFormat::kBf16) return ToFloat(Bf16{static_cast<uint16_t>(code)});
    if (encoding_.format == WeightFormat::kF16) return ToFloat(F16{static_cast<uint16_t>(code)});
    const size_t entry = (first_row_ + row) / encoding_.group_rows * groups_ + Group(col);
    return CodeValue(encoding_.format, code, ZeroPoint(entry)) * ScaleValue(encoding_.scale_type, ScaleBits(entry)) *
           Factor();
  }

  const TestMatrix& matrix_;
  const MatrixShape& shape_;
  const Encoding& encoding_;
  DummyWeights dummy_;
  int outputs_;
  int64_t first_output_;
  int rows_;
  int cols_;
  int first_row_;
  int groups_;
  uint64_t key_;
  bool varied_;
};

}  // namespace

std::string Describe(const Encoding& encoding) {
  constexpr const char* kFormats[] = {"BF16", "F16", "FP8", "int8", "int4", "FP4"};
  constexpr const char* kScales[] = {"F32", "BF16", "F16", "FP8", "E8M0"};
  return fmt::format("{} with {} scales for {} x {}{}{}", kFormats[static_cast<int>(encoding.format)],
                     kScales[static_cast<int>(encoding.scale_type)], encoding.group_rows, encoding.group_cols,
                     encoding.zero_points ? ", zero points" : "", encoding.scattered ? ", scattered" : "");
}

float CodeValue(WeightFormat format, uint32_t code, int zero_point) {
  constexpr float kFp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  if (format == WeightFormat::kFp4) return code < 8 ? kFp4[code] : -kFp4[code - 8];
  if (format == WeightFormat::kFp8) return ToFloat(Fp8{static_cast<uint8_t>(code)});
  return static_cast<float>(static_cast<int>(code) - zero_point);
}

Floats TestMatrix::Values(int index) const {
  Floats values;
  for (int half = 0; half < (shape.gated ? 2 : 1); ++half) Window(*this, index, half).AppendValues(values);
  return values;
}

void TestMatrix::Load(Device& device, std::byte* to) const {
  if (source == Source::kRandomize) {
    device.benchmark_support().Randomize({shape, to}, Deviation(*this), key);
    return;
  }
  device.Fill(to, 0xFF, device.MatrixBytes(shape));
  Write(device, {shape, to});
}

void TestMatrix::Write(Device& device, const Matrix& to) const {
  for (int index = 0; index < shape.count; ++index) {
    Window(*this, index, 0).Write(device, to, index, shape.gated ? Placement::kGate : Placement::kWhole);
    if (shape.gated) Window(*this, index, 1).Write(device, to, index, Placement::kUp);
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
