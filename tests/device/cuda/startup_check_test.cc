// The paths that only Blackwell takes by itself, and what happens when they go wrong.

#include "device/cuda/startup_check.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "device/comparison.h"
#include "engine/watched_device.h"

namespace winnow::test {
namespace {

using cuda::Fp4Gemm;

class Forgetful : public WatchedDevice {
 public:
  using WatchedDevice::Run;
  using WatchedDevice::WatchedDevice;

  void Run(std::span<const Op> ops) override {
    const auto* route = std::get_if<RouteOp>(&ops.front());
    if (route == nullptr || route->rows.count != 6 || ++layers_ != 3) WatchedDevice::Run(ops);
  }

 private:
  int layers_ = 0;
};

using StartUpCheck = OnEachDevice;
WINNOW_TEST_ON_EACH_DEVICE(StartUpCheck);

TEST_P(StartUpCheck, KeepsTunedKernelsOnlyIfTheyAgree) {
  const auto keeps = [](std::unique_ptr<Device> tuned) {
    const Device* const offered = tuned.get();
    return cuda::TunedOrPortable(std::move(tuned), OpenDevice({.kind = GetParam(), .cuda_capability = 86})).get() ==
           offered;
  };
  EXPECT_TRUE(keeps(OpenTestDevice(GetParam())));
  EXPECT_FALSE(keeps(std::make_unique<Forgetful>(GetParam())));

  auto failing = std::make_unique<WatchedDevice>(GetParam());
  failing->failing = true;
  EXPECT_FALSE(keeps(std::move(failing)));
}

// Stands in for cuBLASLt, on the host, as its manual describes it.
class HostLibrary {
 public:
  enum class Fault : uint8_t { kNone, kPlainScales, kOneSetOfScales };

  explicit HostLibrary(Fault fault = Fault::kNone)
      : fault_(fault),
        device_(OpenCudaDevice(TestOptions(DeviceKind::kCuda), [this](const Fp4Gemm& gemm) { Multiply(gemm); })) {}

  Device& device() { return *device_; }
  int calls = 0;

 private:
  Floats Values(const cuda::Fp4Matrices& side, size_t cols, size_t batch) {
    const size_t groups = cols / 16;
    std::vector<uint8_t> codes(side.rows * cols / 2);
    std::vector<Fp8> scales(RoundUp(side.rows, 128) * groups);
    device_->Download(codes.data(), side.codes + batch * codes.size(), codes.size());
    device_->Download(scales.data(), side.scales + (fault_ == Fault::kOneSetOfScales ? 0 : batch * scales.size()),
                      scales.size());
    device_->Synchronize();

    Floats values(codes.size() * 2);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t outer = i / cols;
      const size_t inner = i % cols / 16;
      const size_t tile_start = (inner / 4 * 4 + outer / 128 * groups) * 128;
      const size_t at =
          fault_ == Fault::kPlainScales ? i / 16 : tile_start + outer % 32 * 16 + outer % 128 / 32 * 4 + inner % 4;
      values[i] = CodeValue(WeightFormat::kFp4, codes[i / 2] >> i % 2 * 4 & 0xF, 0) * ToFloat(scales[at]);
    }
    return values;
  }

  void Multiply(const Fp4Gemm& gemm) {
    ++calls;
    std::vector<Bf16> out;
    for (int batch = 0; batch < gemm.batches; ++batch) {
      const Floats weights = Values(gemm.weights, gemm.cols, batch);
      const Floats inputs = Values(gemm.inputs, gemm.cols, batch);
      for (auto row = inputs.begin(); row != inputs.end(); row += gemm.cols) {
        for (const double sum : Product(weights, {row, row + gemm.cols}))
          out.push_back(ToBf16(static_cast<float>(sum)));
      }
    }
    device_->Upload(gemm.out, out.data(), out.size() * sizeof(Bf16));
  }

  Fault fault_;
  std::unique_ptr<Device> device_;
};

class CudaFp4Cores : public testing::Test {
 protected:
  void SetUp() override { SkipWithoutGpu(); }

  // Neither its rows nor its outputs fill the library's tiles.
  static Outputs Run(Device& device, LayerOp op, int rows = 530) {
    Ints ids(rows);
    std::iota(ids.begin(), ids.end(), 0);
    return LayerRunner(device,
                       {.format = kNvfp4,
                        .quantized_inputs = true,
                        .experts = 5,
                        .shared_format = kBf16,
                        .head_format = kNvfp4},
                       rows)
        .Run(op, ids);
  }

  static double WorstRowError(const Outputs& actual, const Outputs& expected, const char* name) {
    double worst = 0;
    for (size_t row = 0; row < expected.size(); ++row) {
      if (expected[row].empty()) continue;
      const Doubles& right = expected[row].at(name).values;
      const auto squared_difference = [](double a, double b) { return (a - b) * (a - b); };
      const double errors = std::inner_product(right.begin(), right.end(), actual[row].at(name).values.begin(), 0.0,
                                               std::plus(), squared_difference);
      const double error = std::sqrt(errors / std::inner_product(right.begin(), right.end(), right.begin(), 0.0));
      if (!(error <= worst)) worst = std::isnan(error) ? HUGE_VAL : error;
    }
    return worst;
  }
};

// FP4 keeps a normal variable to about a tenth. An MLP rounds twice, and its gate doubles the first error's share.
TEST_F(CudaFp4Cores, TakeLargeGemmsWithOnlyTheirRounding) {
  HostLibrary library;
  Device& cpu = SharedDevice(DeviceKind::kCpu);
  EXPECT_EQ(DifferencesBeyondRounding(Run(library.device(), LayerOp::kProject, 200), Run(cpu, LayerOp::kProject, 200)),
            "");
  for (const auto& [op, name, gemms, limit] : {std::tuple{LayerOp::kProjectFresh, "residual", 1, 0.15},
                                               {LayerOp::kLogits, "logits", 1, 0.15},
                                               {LayerOp::kDense, "residual", 2, 0.3},
                                               {LayerOp::kSparse, "residual", 2, 0.3}}) {
    library.calls = 0;
    const double error = WorstRowError(Run(library.device(), op), Run(cpu, op), name);
    fmt::print("operation {}: the worst row is off by {:.3f}\n", static_cast<int>(op), error);
    EXPECT_LT(error, limit);
    EXPECT_EQ(library.calls, gemms);
  }
}

TEST_F(CudaFp4Cores, AreLeftUnusedIfTheLibraryIsWrongOrRefuses) {
  const Outputs exact = Run(SharedDevice(DeviceKind::kCpu), LayerOp::kProject);
  for (const auto fault : {HostLibrary::Fault::kPlainScales, HostLibrary::Fault::kOneSetOfScales}) {
    EXPECT_EQ(DifferencesBeyondRounding(Run(HostLibrary(fault).device(), LayerOp::kProject), exact), "");
  }
  const auto refusing = OpenCudaDevice({}, [](const Fp4Gemm&) { throw Error("not on this GPU"); });
  EXPECT_EQ(DifferencesBeyondRounding(Run(*refusing, LayerOp::kProject), exact), "");
}

TEST_F(CudaFp4Cores, TakeLargeGemmsThroughCublasLt) {
  if (SharedDevice(DeviceKind::kCuda).KernelTier().find("cuBLASLt") == std::string::npos)
    GTEST_SKIP() << "It needs FP4 tensor cores.";
  int calls = 0;
  const auto device = OpenCudaDevice({}, [&calls, library = cuda::CublasLt()](const Fp4Gemm& gemm) {
    library(gemm);
    ++calls;
  });
  Run(*device, LayerOp::kProjectFresh);  // With the start-up check.
  calls = 0;
  const Outputs actual = Run(*device, LayerOp::kProjectFresh);
  EXPECT_EQ(calls, 1) << "cuBLASLt is missing or has failed: see the warning above";
  EXPECT_LT(WorstRowError(actual, Run(SharedDevice(DeviceKind::kCpu), LayerOp::kProjectFresh), "residual"), 0.15);
}

}  // namespace
}  // namespace winnow::test
