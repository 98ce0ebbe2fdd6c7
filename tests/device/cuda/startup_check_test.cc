// What happens when the kernels of an untried GPU go wrong.

#include "device/cuda/startup_check.h"

#include "device/harness.h"
#include "engine/watched_device.h"

namespace winnow::test {
namespace {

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

}  // namespace
}  // namespace winnow::test
