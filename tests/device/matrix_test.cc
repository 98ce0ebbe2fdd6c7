// The values that matrices hold, in every encoding.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "device/cuda/matrix_layout.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

Ints Below(int end) {
  Ints values(end);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

class Matrices : public DeviceTest {
 protected:
  // Reads a matrix back through a product with the identity, `batch` rows at a time. A longer batch repeats it.
  // Before it is normed, the identity is times `input`.
  static void ExpectValues(const Matrix& matrix, const Floats& expected, int batch, float input = 1) {
    const int cols = matrix.shape.cols;
    const int rows = matrix.shape.rows;
    Workload workload = kSmallWorkload;
    const int count = std::max(cols, batch);
    workload.rows = workload.logit_rows = count;
    workload.hidden = cols;
    workload.vocabulary = rows;
    device().ReserveWorkspace(workload);

    std::vector<Bf16> identity(static_cast<size_t>(cols) * cols);
    for (int c = 0; c < cols; ++c) identity[c * cols + c] = ToBf16(input);
    Ints order(count);
    for (int i = 0; i < count; ++i) order[i] = i % cols;
    const Array values(device(), identity);
    const Array squares(device(), Floats(identity.size() / kNormTile, kNormTile * input * input));
    const Array index(device(), order);
    const Array<float> logits(device(), static_cast<size_t>(count) * rows, "the logits");
    for (int first = 0; first < count; first += batch) {
      device().Run(LogitsOp{std::min(batch, count - first),
                            {values.data(), squares.data(), cols, 0},
                            index.data() + first,
                            matrix,
                            logits.data() + ptrdiff_t{first} * rows});
    }

    // A reciprocal root's error; and a GPU holds 17 bits of a weight whose scale it looks up.
    const bool tabled = device().IsGpu() && cuda::Packed(matrix).HasTable();
    // In a large pass it may round each to BF16, from a product of 15 bits.
    const bool rounded = device().IsGpu() && batch > kMaxExactRows && matrix.shape.encoding != kBf16;
    const float tolerance = 0x1p-21F + (tabled ? 0x1p-17F : 0) + (rounded ? 0x1p-8F + 0x1p-15F : 0);
    const Floats actual = logits.Read();
    for (int i = 0; i < count * rows; ++i) {
      const int at = i % rows * cols + i / rows % cols;
      const float value = actual[i];
      if (std::abs(value - expected[at]) <= tolerance * std::abs(expected[at])) continue;
      ADD_FAILURE() << fmt::format("in batches of {}, weight [{},{}] is {} for {}", batch, at / cols, at % cols, value,
                                   expected[at]);
      return;
    }
  }

  // A matrix in which each of `codes` meets every lane, and each of `scales` and of the zero points.
  template <typename Scale>
  static void ExpectEveryCombination(const Encoding& encoding, const Ints& codes, const std::vector<Scale>& scales,
                                     float factor = 1) {
    const MatrixShape shape{encoding, 272, 256};
    const int bits = BitsPerWeight(encoding.format);
    const int groups = shape.cols / encoding.group_cols;
    std::vector<Scale> table;
    std::vector<uint8_t> zero_points;
    for (int at = 0; at < shape.rows * groups; ++at) {
      table.push_back(scales[at % scales.size()]);
      zero_points.push_back(encoding.zero_points ? at / groups % (1 << bits) : encoding.DefaultZeroPoint());
    }
    std::vector<uint8_t> bytes(shape.rows * shape.cols * bits / 8);
    Floats expected;
    for (int at = 0; at < shape.rows * shape.cols; ++at) {
      const int code = codes[(at + at / shape.cols) % codes.size()];
      const int entry = at / shape.cols / encoding.group_rows * groups + at % shape.cols / encoding.group_cols;
      bytes[at * bits / 8] |= code << at * bits % 8;
      expected.push_back(CodeValue(encoding.format, code, zero_points[entry]) * ToFloat(table[entry]) * factor);
    }

    SCOPED_TRACE(Describe(encoding));
    const GuardedMemory memory(device(), device().MatrixBytes(shape), "the matrix");
    const Matrix matrix{shape, memory.data()};
    device().WriteMatrix(
        matrix, 0,
        {encoding, shape.rows, shape.cols, reinterpret_cast<const std::byte*>(bytes.data()), bytes.size() / shape.rows,
         reinterpret_cast<const std::byte*>(table.data()), zero_points.data(), nullptr, groups, factor},
        Placement::kWhole);
    for (const int batch : {6, 256, 257}) ExpectValues(matrix, expected, batch);
    // A dequantizer that left its weights too small would lose small inputs.
    for (const int batch : {6, 256}) ExpectValues(matrix, expected, batch, 0x1p-32F);
    if (!device().IsGpu()) ExpectValues(matrix, expected, 1);  // Its registers then hold a whole panel.
  }
};
WINNOW_TEST_ON_EACH_DEVICE(Matrices);

TEST_P(Matrices, EveryFiniteFp8CodeKeepsItsValue) {
  Ints codes = Below(256);
  codes[0x7F] = codes[0xFF] = 0;
  ExpectEveryCombination({WeightFormat::kFp8, ScaleType::kBf16, 128, 128}, codes,
                         std::vector{ToBf16(3e-5F), ToBf16(7), ToBf16(300)});
}

// The least scales are subnormal, and so is half of FP4's unit.
TEST_P(Matrices, EveryFp4CodeKeepsItsValueUnderEveryScale) {
  std::vector<Fp8> scales;
  for (const int code : Below(0x7F)) scales.push_back({static_cast<uint8_t>(code)});
  ExpectEveryCombination(kNvfp4, Below(16), scales, 1.7e-5F);
}

TEST_P(Matrices, EveryFp4CodeKeepsItsValueUnderPowersOfTwo) {
  std::vector<E8m0> scales;
  for (int exponent = 40; exponent <= 214; exponent += 3) scales.push_back({static_cast<uint8_t>(exponent)});
  ExpectEveryCombination(kMxfp4, Below(16), scales);
}

TEST_P(Matrices, EveryIntegerKeepsItsValueUnderEveryZeroPoint) {
  const std::vector<F16> scales = {{0x0001}, {0x3BFF}, {0x9555}};  // Subnormal, of eleven bits, and negative.
  for (const bool zero_points : {false, true}) {
    ExpectEveryCombination({WeightFormat::kInt8, ScaleType::kF16, 1, 128, zero_points}, Below(256), scales);
    for (const int group : {32, 128}) {
      ExpectEveryCombination({WeightFormat::kInt4, ScaleType::kF16, 1, group, zero_points}, Below(16), scales);
    }
  }
}

TEST_P(Matrices, HoldWhatWasWrittenOrRandomized) {
  using Source = TestMatrix::Source;
  for (const Encoding& encoding : kEncodings) {
    for (const bool transposed : {false, true}) {
      // The key also places a window among FP8's blocks.
      for (uint64_t key = 0; key < (encoding == kFp8 ? 5 : 2); ++key) {
        SCOPED_TRACE(fmt::format("{}{}, key {}", Describe(encoding), transposed ? ", transposed" : "", key));
        const TestMatrix matrix{{encoding, transposed ? 320 : 201, 192, 1, /*gated=*/false, transposed},
                                key,
                                key == 0 ? Source::kRandomize : Source::kWindows};
        const Floats values = matrix.Values(0);
        const LoadedMatrix loaded(device(), matrix);
        for (const int batch : {48, 300}) ExpectValues(loaded.view(), values, batch);
        if (HasFailure()) return;
        const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
        if (key == 0) {
          EXPECT_NEAR(squares / matrix.shape.rows, 1, 0.08);
        }
      }
    }
  }
}

// On a GPU, only so many outputs give each warp two tiles, or a few tens of rows a kernel other than the narrow one.
TEST_P(Matrices, ManyOutputsKeepTheirValuesInEveryBatch) {
  if (!device().IsGpu()) GTEST_SKIP();
  for (const Encoding& encoding : {kInt4, kAwq, kInt4By32, kNvfp4, kFp8, kF16}) {
    SCOPED_TRACE(Describe(encoding));
    const TestMatrix matrix{{encoding, 110'001, 192}, 1};
    const Floats values = matrix.Values(0);
    const LoadedMatrix loaded(device(), matrix);
    for (const int batch : {8, 24, 40}) ExpectValues(loaded.view(), values, batch);
  }
}

// It is larger than the buffer through which a GPU takes it.
TEST_P(Matrices, ALongMatrixArrivesWhole) {
  const TestMatrix matrix{{kActOrder, 230'000, 64}, 1};
  ExpectValues(LoadedMatrix(device(), matrix).view(), matrix.Values(0), 64);
}

}  // namespace
}  // namespace winnow::test
