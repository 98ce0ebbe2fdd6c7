// The large GEMMs that Blackwell gives to a library, and what happens when that library is wrong.

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "device/comparison.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/gemm_library.h"
#include "device/layer_case.h"

namespace winnow::test {

void LaunchSm90Cutlass(const cuda::LibraryGemm& gemm);

namespace {

enum class Fault : uint8_t { kNone, kScalesByRow, kOneSetOfWeights, kRefuses };

// Stands in for CUTLASS, on the host, with the layouts that its manual describes.
class HostLibrary {
 public:
  HostLibrary(Device& device, Fault fault) : device_(device), fault_(fault) {}

  void Multiply(const cuda::LibraryGemm& gemm) const {
    if (fault_ == Fault::kRefuses) throw Error("not on this GPU");
    const int cols = gemm.weights.cols;
    const auto groups = Read<cuda::LibraryGroup>(gemm.groups, gemm.count);
    for (int own = 0; own < gemm.count; ++own) {
      const cuda::LibraryGroup& group = groups[own];
      if (group.rows == 0) continue;
      const Floats weights = Values(gemm.weights, fault_ == Fault::kOneSetOfWeights ? 0 : group.weights, true);
      const Floats inputs = Values(gemm.inputs, own, false);
      std::vector<Bf16> out;
      for (auto row = inputs.begin(); row != inputs.begin() + ptrdiff_t{group.rows} * cols; row += cols) {
        for (const double sum : Product(weights, {row, row + cols})) out.push_back(ToBf16(static_cast<float>(sum)));
      }
      device_.Upload(gemm.out + ptrdiff_t{own} * gemm.inputs.rows * gemm.weights.rows, out.data(),
                     out.size() * sizeof(Bf16));
    }
  }

 private:
  template <typename T>
  std::vector<T> Read(const void* from, size_t count) const {
    std::vector<T> values(count);
    device_.Download(values.data(), from, count * sizeof(T));
    device_.Synchronize();
    return values;
  }

  Floats Values(const cuda::LibraryMatrices& side, int matrix, bool is_weights) const {
    const size_t rows = side.rows;
    const size_t cols = side.cols;
    const bool by_row = fault_ == Fault::kScalesByRow;
    Floats values(rows * cols);
    if (side.format == WeightFormat::kBf16) {
      for (size_t i = 0; const Bf16 value : Read<Bf16>(side.Codes(matrix), values.size())) values[i++] = ToFloat(value);
    } else if (side.format == WeightFormat::kFp8) {
      const auto codes = Read<Fp8>(side.Codes(matrix), values.size());
      const Floats scales = Read<float>(side.Scales(matrix), values.size() / 128);
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = ToFloat(codes[i]) * (is_weights ? scales[by_row ? i / 128 : i % cols / 128 * rows + i / cols] : 1);
      }
    } else {
      const auto codes = Read<uint8_t>(side.Codes(matrix), values.size() / 2);
      const auto scales = Read<Fp8>(side.Scales(matrix), RoundUp<size_t>(rows, 128) * cols / 16);
      for (size_t i = 0; i < values.size(); ++i) {
        const size_t outer = i / cols;
        const size_t inner = i % cols / 16;
        const size_t tile_start = (inner / 4 * 4 + outer / 128 * cols / 16) * 128;
        const size_t at = by_row ? i / 16 : tile_start + outer % 32 * 16 + outer % 128 / 32 * 4 + inner % 4;
        values[i] = CodeValue(WeightFormat::kFp4, codes[i / 2] >> i % 2 * 4 & 0xF, 0) * ToFloat(scales[at]);
      }
    }
    return values;
  }

  Device& device_;
  Fault fault_;
};

// A GPU with a library, which is the stand-in if `real` is empty.
class LibraryDevice {
 public:
  explicit LibraryDevice(const cuda::GemmLibrary& real, Fault fault = Fault::kNone)
      : device_(OpenCudaDevice(TestOptions(DeviceKind::kCuda), [=, this](const cuda::LibraryGemm& gemm) {
          real ? real(gemm) : HostLibrary(*device_, fault).Multiply(gemm);
          formats.push_back(gemm.weights.format);
        })) {}

  Device& operator*() { return *device_; }

  std::vector<WeightFormat> formats;  // Of each call.

 private:
  std::unique_ptr<Device> device_;
};

Outputs RunRows(LayerRunner& runner, LayerOp op, int rows) {
  Ints ids(rows);
  std::iota(ids.begin(), ids.end(), 0);
  return runner.Run(op, ids);
}

Outputs RunLayer(Device& device, const LayerCase& layer, LayerOp op, int rows) {
  LayerRunner runner(device, layer, rows);
  return RunRows(runner, op, rows);
}

double WorstRowError(const Outputs& actual, const Outputs& expected) {
  double worst = 0;
  size_t compared = 0;
  for (size_t row = 0; row < expected.size(); ++row) {
    if (expected[row].empty()) continue;
    if (expected[row].contains("experts") && expected[row].at("experts").values != actual[row].at("experts").values) {
      continue;
    }
    const double error = RelativeError(actual[row].at("residual").values, expected[row].at("residual").values);
    ++compared;
    if (!(error <= worst)) worst = std::isnan(error) ? HUGE_VAL : error;
  }
  EXPECT_GT(compared, expected.size() / 2) << "too many rows chose other experts";
  return worst;
}

// Neither its rows nor its outputs fill the library's tiles.
constexpr int kRows = 530;

constexpr LayerCase LayerIn(const Encoding& encoding, bool quantized_inputs) {
  const int step = encoding.format == WeightFormat::kFp8 ? 128 : 64;
  return {.format = encoding,
          .quantized_inputs = quantized_inputs,
          .hidden = 3 * step,
          .dense_width = 3 * step,
          .experts = 3,
          .expert_width = step,
          .shared_width = step};
}

// The parameter says whether the library is CUTLASS.
class CudaLibrary : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    SkipWithoutGpu();
    if (IsSkipped() || HasFailure() || !GetParam()) return;
    const std::string tier = SharedDevice(DeviceKind::kCuda).KernelTier();
    if (tier.starts_with("capability 10.")) real_ = cuda::BuiltLibrary(100);
#ifdef WINNOW_CUTLASS_SM90
    if (tier.find("wgmma") != std::string::npos) real_ = LaunchSm90Cutlass;
    has_fp4_ = tier.starts_with("capability 10.");
#endif
    if (!real_) GTEST_SKIP() << "It needs a build for this GPU, and capability 9.0 or 10.x";
  }

  // The library must take so many `calls` in that format.
  static void ExpectNearTheCpu(LibraryDevice& device, const LayerCase& layer, LayerOp op, int rows, WeightFormat format,
                               int calls, double limit) {
    SCOPED_TRACE(fmt::format("{}, operation {}, {} rows", Describe(layer.format), static_cast<int>(op), rows));
    LayerRunner runner(*device, layer, rows);
    device.formats.clear();
    const Outputs actual = RunRows(runner, op, rows);
    EXPECT_LT(WorstRowError(actual, RunLayer(SharedDevice(DeviceKind::kCpu), layer, op, rows)), limit);
    EXPECT_EQ(device.formats, std::vector(calls, format));
  }

  cuda::GemmLibrary real_;
  bool has_fp4_ = true;
};
INSTANTIATE_TEST_SUITE_P(, CudaLibrary, testing::Bool(), [](auto info) { return info.param ? "Cutlass" : "StandIn"; });

// FP4 keeps a normal variable to about a tenth, and FP8 to 0.026. An MLP rounds twice, and its gate doubles the first
// error's share. With 1,100 rows each expert has two groups.
TEST_P(CudaLibrary, TakesLargeGemmsWithOnlyTheirRounding) {
  LibraryDevice device(real_);
  for (const auto& [encoding, format, limit] : {std::tuple{kInt4, WeightFormat::kBf16, 0.006},
                                                {kFp8, WeightFormat::kFp8, 0.04},
                                                {kFp8ByRow, WeightFormat::kFp8, 0.04},
                                                {kNvfp4, WeightFormat::kFp4, 0.15}}) {
    if (format == WeightFormat::kFp4 && !has_fp4_) continue;
    const LayerCase layer = LayerIn(encoding, /*quantized_inputs=*/true);
    ExpectNearTheCpu(device, layer, LayerOp::kProject, 200, format, 0, 0.006);
    ExpectNearTheCpu(device, layer, LayerOp::kProjectFresh, kRows, format, 1, limit);
    ExpectNearTheCpu(device, layer, LayerOp::kDense, kRows, format, 2, 2 * limit);
    if (encoding != kFp8ByRow) ExpectNearTheCpu(device, layer, LayerOp::kSparse, 1100, format, 4, 2 * limit);
  }
}

TEST_P(CudaLibrary, TakesEveryEncodingInBf16) {
  LibraryDevice device(real_);
  for (const Encoding& encoding : kEncodings) {
    const LayerCase layer = {.format = encoding, .hidden = 64, .heads = 3};
    ExpectNearTheCpu(device, layer, LayerOp::kProjectFresh, kRows, WeightFormat::kBf16, 1, 0.006);
  }
}

TEST_P(CudaLibrary, TakesWhatExceedsItsMemoryInSeveralPasses) {
  if (!GetParam()) GTEST_SKIP() << "The stand-in would take minutes";
  LibraryDevice device(real_);
  const LayerCase many = {.format = kInt4, .experts = 130, .experts_per_token = 8, .shared_width = 0};
  ExpectNearTheCpu(device, many, LayerOp::kSparse, 4200, WeightFormat::kBf16, 4, 0.012);
  const LayerCase wide = {.format = kInt4, .randomize = true, .hidden = 128, .dense_width = 32768};
  ExpectNearTheCpu(device, wide, LayerOp::kDense, 4200, WeightFormat::kBf16, 3, 0.012);
}

class CudaLibraryCheck : public testing::Test {
 protected:
  void SetUp() override { SkipWithoutGpu(); }
};

TEST_F(CudaLibraryCheck, LeavesAWrongLibraryUnused) {
  for (const auto& [encoding, fault] : {std::tuple{kNvfp4, Fault::kScalesByRow},
                                        {kFp8, Fault::kScalesByRow},
                                        {kInt4, Fault::kOneSetOfWeights},
                                        {kInt4, Fault::kRefuses}}) {
    SCOPED_TRACE(Describe(encoding));
    const LayerCase layer = LayerIn(encoding, /*quantized_inputs=*/true);
    LibraryDevice device({}, fault);
    LayerRunner runner(*device, layer, kRows);
    device.formats.clear();
    const Outputs actual = RunRows(runner, LayerOp::kProject, kRows);
    EXPECT_LT(WorstRowError(actual, RunLayer(SharedDevice(DeviceKind::kCpu), layer, LayerOp::kProject, kRows)), 0.006);
    // BF16 has no scales, so it still serves where only those are wrong.
    EXPECT_EQ(device.formats, std::vector(fault == Fault::kScalesByRow ? 1 : 0, WeightFormat::kBf16));
  }
}

}  // namespace
}  // namespace winnow::test
