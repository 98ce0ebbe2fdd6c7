#include "engine/diagnostics/doctor.h"

#include <gmock/gmock.h>

#include "engine/diagnostics/layer_comparison.h"
#include "engine/harness.h"
#include "engine/watched_device.h"

namespace winnow::test {
namespace {

// Its softmax is too sharp, in passes of one size.
class MiscomputingDevice : public WatchedDevice {
 public:
  MiscomputingDevice(DeviceKind kind, int rows) : WatchedDevice(kind), rows_(rows) {}

  using Device::Run;
  void Run(std::span<const Op> ops) override {
    std::vector<Op> changed(ops.begin(), ops.end());
    for (Op& op : changed) {
      if (auto* attend = std::get_if<MlaOp>(&op); attend != nullptr && attend->rows.count == rows_) attend->scale *= 4;
    }
    WatchedDevice::Run(changed);
  }

 protected:
  int rows_;
};

// The same, but only with FP8 activations.
class WrongInFp8 : public MiscomputingDevice {
 public:
  explicit WrongInFp8(DeviceKind kind) : MiscomputingDevice(kind, 0) {}

  void ReserveWorkspace(const Workload& workload) override {
    rows_ = workload.fp8_activations ? kMaxExactRows + 1 : 0;
    MiscomputingDevice::ReserveWorkspace(workload);
  }
};

class Doctor : public OnEachDevice {
 protected:
  static Finding KernelsOf(Device& device) {
    Finding found;
    CheckKernels(std::array{NamedGpu{0, &device}}, [&](Finding finding) { found = std::move(finding); });
    fmt::print("{}\n", found.detail);
    return found;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(Doctor);

TEST_P(Doctor, FindsWrongAttentionInOneSizeOfPass) {
  EXPECT_EQ(KernelsOf(*OpenTestDevice(GetParam())).status, Finding::Status::kOk);
  MiscomputingDevice device(GetParam(), 6);
  const Finding finding = KernelsOf(device);
  EXPECT_EQ(finding.status, Finding::Status::kFailed);
  EXPECT_THAT(finding.detail, testing::HasSubstr("in BF16 (a pass of 6 rows)"));
}

TEST_P(Doctor, EveryLayerOfACheckpointIsComparedWithTheCpu) {
  const std::unique_ptr<Device> right = OpenTestDevice(GetParam());
  MiscomputingDevice wrong(GetParam(), 1);
  const std::vector<LayerDifference> differences =
      CompareLayers(Checkpoint(kTinyModel), {{0, 4}, NoisyPrompt(0, 200)}, std::array<Device*, 2>{right.get(), &wrong});
  ASSERT_EQ(differences.size(), 8);
  for (const auto& [layer, device, rows, error, agrees] : differences) {
    fmt::print("Layer {} on device {}: {:.3f} in a pass of {} rows\n", layer, device, error, rows);
    EXPECT_EQ(agrees, device == 0) << "layer " << layer;
  }
}

TEST_P(Doctor, QuantizedActivationsAreComparedUnlessTheyAreTurnedOff) {
  WrongInFp8 device(GetParam());
  for (const bool bf16_activations : {false, true}) {
    const LayerTest test{.layers = {0, 1}, .tokens = NoisyPrompt(0, 200), .bf16_activations = bf16_activations};
    EXPECT_EQ(CompareLayers(Checkpoint(kTinyModel), test, std::array<Device*, 1>{&device}).front().agrees,
              bf16_activations);
  }
}

}  // namespace
}  // namespace winnow::test
