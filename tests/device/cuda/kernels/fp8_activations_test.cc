// Large GEMMs whose activations are rounded to FP8.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/comparison.h"
#include "device/cuda/dispatch.h"

namespace winnow::test {
namespace {

TEST(Fp8Cores, TakeDeclaredMatricesWhoseScalesLastAStage) {
  const auto suits = [](const Encoding& encoding, int cols = 6144) {
    return cuda::InputFormat({.encoding = encoding, .rows = 4096, .cols = cols, .quantized_inputs = true}) ==
           WeightFormat::kFp8;
  };
  for (const Encoding& encoding : kEncodings) {
    const bool expected = encoding.format == WeightFormat::kFp8 && encoding.group_cols >= 128;
    EXPECT_EQ(suits(encoding), expected) << Describe(encoding);
  }
  EXPECT_FALSE(suits(kFp8, 192));
  EXPECT_EQ(cuda::InputFormat({kFp8, 4096, 6144}), WeightFormat::kBf16) << "the checkpoint quantises only its weights";
}

class CudaFp8Activations : public testing::Test {
 protected:
  void SetUp() override {
    SkipWithoutGpu();
    if (IsSkipped() || HasFailure()) return;
    if (device().KernelTier().find("wgmma") == std::string::npos) GTEST_SKIP() << "Only Hopper's kernels take them";
  }

  static Device& device() { return SharedDevice(DeviceKind::kCuda); }
};

// Rows differ widely in size, and have outliers. The longest sum would be 1% short if the tensor cores kept all of it.
TEST_F(CudaFp8Activations, AGemmIsThatOfTheRoundedInputs) {
  constexpr int kRows = 301;
  constexpr int kOutputs = 208;
  constexpr int kBrokenRow = 77;
  for (const auto& [encoding, cols] : {std::pair{kFp8, 128}, {kFp8, 16384}, {kFp8ByRow, 640}}) {
    SCOPED_TRACE(fmt::format("{}, {} columns", Describe(encoding), cols));
    const TestMatrix matrix{{.encoding = encoding, .rows = kOutputs, .cols = cols, .quantized_inputs = true}, 5};
    const LoadedMatrix loaded(device(), matrix);
    std::vector<Bf16> x(size_t{kRows} * cols);
    for (int i = 0; i < std::ssize(x); ++i) {
      x[i] = ToBf16(std::ldexp(RandomNormal(1, i) * (i % 1999 == 0 ? 100.0F : 1.0F), i / cols % 41 - 20));
    }
    x[size_t{kBrokenRow} * cols + 3] = ToBf16(INFINITY);
    const Array inputs(device(), x);
    const Array<Bf16> out(device(), size_t{kRows} * kOutputs, "the outputs");
    device().ReserveWorkspace({.rows = kRows, .hidden = kColumnStep, .project_cols = cols, .fp8_activations = true});
    device().Run(ProjectOp{kRows, inputs.data(), loaded.view(), /*add=*/false, Hidden::Partial(out.data(), kOutputs)});

    const std::vector<Bf16> actual = out.Read();
    const Floats weights = matrix.Values(0);
    for (size_t row = 0; row < kRows; ++row) {
      const Doubles outputs = ToDoubles(&actual[row * kOutputs], kOutputs);
      if (row == kBrokenRow) {
        EXPECT_TRUE(std::ranges::all_of(outputs, [](double value) { return std::isnan(value); }));
        continue;
      }
      Doubles rounded = ToDoubles(&x[row * cols], cols);
      const double peak = std::max(std::ranges::max(rounded), -std::ranges::min(rounded));
      const double scale = std::exp2(std::ceil(std::log2(peak / 448)));
      for (double& value : rounded) value = ToFloat(ToFp8(static_cast<float>(value / scale))) * scale;
      // Rounding the outputs to BF16 gives 0.0017, and inputs that were not rounded would give 0.026.
      ASSERT_LT(RelativeError(outputs, Product(weights, rounded)), 0.003) << "in row " << row;
    }
  }
}

// The numbers of rows give the experts' jobs every width. Each rounding of a GEMM's inputs adds an error of 0.026.
TEST_F(CudaFp8Activations, LayersDifferFromTheCpusOnlyByThatRounding) {
  constexpr LayerCase kBlocks{.name = "in blocks",
                              .quantized_inputs = true,
                              .hidden = 384,
                              .q_rank = 128,
                              .dense_width = 640,
                              .expert_width = 256,
                              .shared_width = 128};
  LayerCase by_row = kBlocks;
  by_row.name = "by row, with a BF16 shared expert";
  by_row.format = kFp8ByRow;
  by_row.shared_format = kBf16;
  for (const LayerCase& layer : {kBlocks, by_row}) {
    for (const auto& [op, name] : {std::pair{LayerOp::kPrepare, "queries"},
                                   {LayerOp::kProject, "residual"},
                                   {LayerOp::kDense, "residual"},
                                   {LayerOp::kSparse, "residual"}}) {
      Ints ids(1500);
      std::iota(ids.begin(), ids.end(), 0);
      const Outputs expected = LayerRunner(SharedDevice(DeviceKind::kCpu), layer, 1500).Run(op, ids);
      LayerRunner runner(device(), layer, 1500);
      for (int rows = 1500; rows > kMaxExactRows; rows -= op == LayerOp::kSparse ? 59 : 621) {
        ids.resize(rows);
        SCOPED_TRACE(fmt::format("{}, operation {}, {} rows", layer.name, static_cast<int>(op), ids.size()));
        Doubles errors;
        for (size_t row = 0; const RowOutputs& actual : runner.Run(op, ids)) {
          const RowOutputs& cpus = expected[row++];
          if (cpus.empty() || (cpus.contains("experts") && cpus.at("experts").values != actual.at("experts").values)) {
            continue;
          }
          errors.push_back(RelativeError(actual.at(name).values, cpus.at(name).values));
        }
        ASSERT_GT(errors.size(), ids.size() * 4 / 5);
        std::ranges::sort(errors);
        EXPECT_LT(errors.back(), 0.08);
        EXPECT_GT(errors[errors.size() / 2], 0.006) << "so the inputs were not rounded";
      }
      ids.resize(kMaxExactRows);
      LayerCase undeclared = layer;
      undeclared.quantized_inputs = false;
      const Outputs small = runner.Run(op, ids);
      EXPECT_EQ(DifferencesInBits(small, LayerRunner(device(), undeclared, kMaxExactRows).Run(op, ids)), "");
    }
  }
}

}  // namespace
}  // namespace winnow::test
