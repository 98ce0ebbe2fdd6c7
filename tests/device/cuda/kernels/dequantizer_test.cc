// Which dequantizer each format gets, and what its layout costs.

#include <gtest/gtest.h>

#include "device/cuda/matrix_layout.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

using cuda::Dequantizer;

TEST(Dequantizers, PublishedFormatsHaveTheirOwnAndStayNearTheirStoredSize) {
  const struct {
    Encoding encoding;
    Dequantizer dequantizer;
    double stored_bits;  // For each weight, in a checkpoint.
    double most_growth;
  } cases[] = {
      {kBf16, Dequantizer::kBf16, 16, 1},
      {kF16, Dequantizer::kF16, 16, 1},
      {kFp8, Dequantizer::kFp8, 8 + 32.0 / 128 / 128, 1.008},
      {kNvfp4, Dequantizer::kFp4, 4 + 8.0 / 16, 1.0001},
      {kMxfp4, Dequantizer::kMxfp4, 4 + 8.0 / 32, 1},
      {kInt8, Dequantizer::kInt8, 8 + 16.0 / 128, 1},
      {kInt8ByRow, Dequantizer::kInt8, 8 + 16.0 / 6144, 1},
      {kInt4, Dequantizer::kInt4, 4 + 16.0 / 128, 1},
      {kAwq, Dequantizer::kInt4, 4 + 20.0 / 64, 1.015},
      {kInt4By32, Dequantizer::kInt4By32, 4 + 20.0 / 32, 1.028},
      {kActOrder, Dequantizer::kTabled, 4 + 20.0 / 32, 1.14},
  };
  for (const auto& [encoding, dequantizer, stored_bits, most_growth] : cases) {
    SCOPED_TRACE(Describe(encoding));
    const MatrixShape experts{encoding, 4096, 6144, 256, /*gated=*/true};
    EXPECT_EQ(cuda::ChooseDequantizer(experts), dequantizer);
    const double stored = stored_bits / 8 * 4096 * 6144 * 256;
    EXPECT_GE(cuda::PackedBytes(experts), stored - 1);
    EXPECT_LE(cuda::PackedBytes(experts), stored * most_growth + 1);
  }
}

TEST(Dequantizers, TransposedScalesAreLookedUpUnlessTheyComeInBlocks) {
  for (const Encoding& encoding : kEncodings) {
    const Dequantizer dequantizer =
        cuda::ChooseDequantizer({encoding, 512, 192, 64, /*gated=*/false, /*transposed=*/true});
    EXPECT_EQ(dequantizer == Dequantizer::kTransposed, encoding.IsQuantized() && encoding.group_rows < 64)
        << Describe(encoding);
  }
}

TEST(Dequantizers, OnlyBlackwellUsesALibraryAndOnlyForManyRows) {
  const auto gpu = [](int capability) { return cuda::Gpu{capability, 132, size_t{227} * 1024}; };
  for (const int capability : {80, 86, 89, 90, 100, 103, 120, 121}) {
    EXPECT_EQ(gpu(capability).IsUntried(), capability >= 100);
    EXPECT_EQ(cuda::DispatchAs(gpu(121), capability).library, capability >= 120);
    const cuda::LibraryFormats formats =
        cuda::ChooseLibraryFormats(gpu(capability), {.rows = 8192, .fp4_activations = true});
    EXPECT_EQ(formats.For(WeightFormat::kFp4) == WeightFormat::kFp4, capability >= 100);
    EXPECT_EQ(formats.For(WeightFormat::kFp8) == WeightFormat::kBf16, capability / 10 == 10);
    EXPECT_FALSE(cuda::ChooseLibraryFormats(gpu(capability), {.rows = 511, .fp4_activations = true}).Any());
  }
  for (const Encoding& encoding : kEncodings) {
    const WeightFormat format = cuda::InputFormat({.encoding = encoding, .cols = 6144, .quantized_inputs = true});
    EXPECT_EQ(format == WeightFormat::kFp4, encoding == kNvfp4) << Describe(encoding);
  }
  EXPECT_EQ(cuda::InputFormat({kNvfp4, 6144, 16384}), WeightFormat::kBf16) << "only its weights are quantised";

  const auto suits = [&](int capability, int outputs, int rows, int matrices) {
    return cuda::SuitsLibrary(gpu(capability), WeightFormat::kFp4, {outputs / 16, 6144 / 64}, rows, matrices);
  };
  EXPECT_TRUE(suits(100, 4096, 8 * 2048, 256));
  EXPECT_FALSE(suits(100, 4096, 8 * 1024, 256));
  EXPECT_TRUE(suits(120, 4096, 8 * 8192, 256));
  EXPECT_FALSE(suits(120, 4096, 8 * 4096, 256));
  EXPECT_TRUE(suits(120, 4096, 512, 1));
  EXPECT_FALSE(suits(100, 4096, 511, 1));
  EXPECT_FALSE(suits(100, 154880, 8192, 1)) << "its copy would not fit";
}

}  // namespace
}  // namespace winnow::test
