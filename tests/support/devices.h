#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "device/cuda/cuda_device.h"
#include "device/device.h"

namespace winnow::test {

// Skips the test where there is no GPU. With WINNOW_REQUIRE_GPU set, that is a failure instead. Call it from SetUp.
inline void SkipWithoutGpu() {
  const auto obstacle = WhyCudaIsUnusable(0);
  if (!obstacle) return;
  ASSERT_EQ(std::getenv("WINNOW_REQUIRE_GPU"), nullptr) << *obstacle;
  GTEST_SKIP() << *obstacle;
}

// With WINNOW_TEST_CAPABILITY=80, say, a GPU is dispatched as --cuda-capability 8.0 would.
inline DeviceOptions TestOptions(DeviceKind kind) {
  const char* capability = std::getenv("WINNOW_TEST_CAPABILITY");
  return {.kind = kind, .cuda_capability = capability != nullptr ? std::optional(std::stoi(capability)) : std::nullopt};
}

inline std::unique_ptr<Device> OpenTestDevice(DeviceKind kind) { return OpenDevice(TestOptions(kind)); }

// A suite that runs once on each device. Instantiate it with WINNOW_TEST_ON_EACH_DEVICE.
class OnEachDevice : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda) SkipWithoutGpu();
  }
};

inline std::string DeviceName(const testing::TestParamInfo<DeviceKind>& info) {
  return info.param == DeviceKind::kCuda ? "Cuda" : "Cpu";
}

}  // namespace winnow::test

#define WINNOW_TEST_ON_EACH_DEVICE(suite)                                                                     \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(::winnow::DeviceKind::kCpu, ::winnow::DeviceKind::kCuda), \
                           ::winnow::test::DeviceName)
