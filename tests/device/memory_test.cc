// Copies, events, and the values that weights and dummy data hold.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

class Memory : public DeviceTest {
 protected:
  // Reads a matrix back through a product with the identity, `batch` rows at a time.
  static void ExpectValues(const Matrix& matrix, const Floats& expected, int batch) {
    const int cols = matrix.shape.cols;
    const int rows = matrix.shape.rows;
    Workload workload = kSmallWorkload;
    workload.rows = workload.logit_rows = workload.hidden = cols;
    workload.vocabulary = rows;
    device().ReserveWorkspace(workload);

    std::vector<Bf16> identity(static_cast<size_t>(cols) * cols);
    for (int c = 0; c < cols; ++c) identity[c * cols + c] = ToBf16(1);
    Ints order(cols);
    std::iota(order.begin(), order.end(), 0);
    const Array values(device(), identity);
    const Array squares(device(), Floats(identity.size() / kNormTile, kNormTile));  // An RMS of 1.
    const Array index(device(), order);
    const Array<float> logits(device(), expected.size(), "the logits");
    for (int first = 0; first < cols; first += batch) {
      device().Run(LogitsOp{std::min(batch, cols - first),
                            {values.data(), squares.data(), cols, 0},
                            index.data() + first,
                            matrix,
                            logits.data() + ptrdiff_t{first} * rows});
    }

    const Floats actual = logits.Read();
    for (int at = 0; at < rows * cols; ++at) {
      const float value = actual[at % cols * rows + at / cols];
      if (std::abs(value - expected[at]) <= 0x1p-21F * std::abs(expected[at])) continue;  // A reciprocal root's error.
      ADD_FAILURE() << fmt::format("in batches of {}, weight [{},{}] is {} for {}", batch, at / cols, at % cols, value,
                                   expected[at]);
      return;
    }
  }
};
WINNOW_TEST_ON_EACH_DEVICE(Memory);

TEST_P(Memory, CopiesInOrderAndLetsTheSourceBeReused) {
  const Array<uint8_t> array(device(), 1001);
  std::vector<uint8_t> source(1000, 7);
  device().Upload(array.data() + 1, source.data(), source.size());
  std::ranges::fill(source, 8);
  device().Fill(array.data() + 3, 9, 997);

  const Buffer pinned = device().AllocatePinned(1001);
  const auto start = device().CreateEvent();
  const auto end = device().CreateEvent();
  start->Record();
  device().Download(pinned.get(), array.data(), 1001);
  end->Record();
  end->Wait();
  const auto* bytes = reinterpret_cast<const uint8_t*>(pinned.get());
  EXPECT_EQ((Ints{bytes[0], bytes[1], bytes[2], bytes[3], bytes[999], bytes[1000]}), (Ints{0xFF, 7, 7, 9, 9, 7}));
  EXPECT_GE(end->MillisecondsSince(*start), 0);
}

TEST_P(Memory, AlignsAllocationsAndRefusesImpossibleOnes) {
  EXPECT_THROW(device().Allocate(size_t{1} << 60), Error);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(device().Allocate(3).get()) % 256, 0);
  const DeviceMemory memory = device().Memory();
  EXPECT_GT(memory.free, 0);
  EXPECT_LE(memory.free, memory.total);
}

TEST_P(Memory, EveryFiniteFp8CodeKeepsItsValue) {
  constexpr MatrixShape kShape{WeightFormat::kFp8, 64, 256};
  std::vector<std::byte> codes;
  Floats expected;
  for (int at = 0; at < kShape.rows * kShape.cols; ++at) {
    const int code = (at + at / kShape.cols) % 256;
    codes.push_back(static_cast<std::byte>(code % 128 == 127 ? 0 : code));
    expected.push_back(ToFloat(std::bit_cast<Fp8>(codes.back())) * (at % kShape.cols < 128 ? 3e-5F : 7));
  }
  const Floats scales = {3e-5F, 7};
  const GuardedMemory memory(device(), device().MatrixBytes(kShape), "the matrix");
  const Matrix matrix{kShape, memory.data()};
  device().WriteMatrix(matrix, 0,
                       {.format = WeightFormat::kFp8,
                        .rows = kShape.rows,
                        .cols = kShape.cols,
                        .codes = codes.data(),
                        .stored_cols = kShape.cols,
                        .scales = scales.data(),
                        .block_rows = 128,
                        .block_cols = 128},
                       Placement::kWhole);
  for (const int batch : {1, 256}) ExpectValues(matrix, expected, batch);
}

TEST_P(Memory, MatricesHoldWhatWasWrittenOrRandomized) {
  using Source = TestMatrix::Source;
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kFp8}) {
    for (const Source source : {Source::kWindows, Source::kTransposedWindows, Source::kRandomize}) {
      for (uint64_t key = 0; key < 4; ++key) {  // The key also places the window.
        SCOPED_TRACE(fmt::format("{} bits, source {}, key {}", BitsPerWeight(format), static_cast<int>(source), key));
        const TestMatrix matrix{{format, source == Source::kTransposedWindows ? 320 : 201, 192}, key, source};
        ExpectValues(LoadedMatrix(device(), matrix).view(), matrix.Values(0), 48);
        if (HasFailure()) return;
      }
    }
  }
}

TEST_P(Memory, RandomArraysFollowTheirFormula) {
  const Array<Bf16> values(device(), 10'001, "the values");
  device().Randomize(values.data(), 10'001, 0.3F, 5);
  int wrong = 0;
  for (uint64_t i = 0; const Bf16 value : values.Read()) {
    wrong += value.bits == ToBf16(RandomNormal(5, i++) * 0.3F).bits ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);

  const Array<IndexPage> pages(device(), 3, "the pages");
  device().Randomize(pages.data(), 3, 6);
  wrong = 0;
  for (uint64_t i = 0; const IndexPage& page : pages.Read()) {
    for (const auto& key : page.keys) {
      for (const Fp8 code : key) wrong += code.bits == ToFp8(RandomNormal(6, i++) * 128).bits ? 0 : 1;
    }
    EXPECT_EQ(std::ranges::count(page.scales, 1.0F / 128), kPageTokens);
  }
  EXPECT_EQ(wrong, 0);
}

TEST_P(Memory, GatherWithoutAnIndexCopiesRowsInOrder) {
  constexpr int kValues = 3 * 64;
  device().ReserveWorkspace(kSmallWorkload);
  std::vector<Bf16> rows(kValues);
  for (int i = 0; i < kValues; ++i) rows[i] = ToBf16(static_cast<float>(i));
  const Array source(device(), rows);
  const Array norm(device(), Floats(64, 1));
  const Array<Bf16> residual(device(), kValues);
  const Array<Bf16> values(device(), kValues);
  const Array<float> squares(device(), kValues / kNormTile);
  device().Run(
      GatherOp{3, source.data(), nullptr, {residual.data(), {values.data(), squares.data(), 64}}, norm.data()});
  EXPECT_TRUE(std::ranges::equal(residual.Read(), rows, {}, &Bf16::bits, &Bf16::bits));
}

}  // namespace
}  // namespace winnow::test
