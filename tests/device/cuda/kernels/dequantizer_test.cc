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

TEST(Dequantizers, OnlyBlackwellGivesNvfp4ToFp4CoresAndOnlyManyRows) {
  for (const int capability : {80, 86, 89, 90, 100, 103, 120, 121}) {
    const cuda::Gpu gpu = cuda::DispatchAs({121, 132, size_t{227} * 1024}, capability);
    EXPECT_EQ(gpu.fp4_cores, capability >= 100);
    EXPECT_EQ(gpu.IsUntried(), capability >= 100);
    EXPECT_EQ(gpu.HasDependentLaunch(), capability >= 90);
  }
  const auto suits = [](MatrixShape shape, int rows) {
    shape.quantized_inputs = true;
    return cuda::SuitsFp4Cores(shape, rows);
  };
  for (const Encoding& encoding : kEncodings) {
    EXPECT_EQ(suits({encoding, 4096, 6144, 256}, 8 * 4096), encoding == kNvfp4) << Describe(encoding);
  }
  EXPECT_FALSE(suits({kNvfp4, 4096, 6144, 256}, 8 * 2048));
  EXPECT_FALSE(suits({kNvfp4, 6144, 16384}, 511));
  EXPECT_TRUE(suits({kNvfp4, 6144, 16384}, 512));
  EXPECT_FALSE(suits({kNvfp4, 154880, 6144}, 8192)) << "its copy would not fit";
  EXPECT_FALSE(cuda::SuitsFp4Cores({kNvfp4, 6144, 16384}, 512)) << "the checkpoint quantises only its weights";
}

}  // namespace
}  // namespace winnow::test
