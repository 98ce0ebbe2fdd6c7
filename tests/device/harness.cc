#include "device/harness.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <map>
#include <string_view>

namespace winnow::test {
namespace {

// Closes the devices before the CUDA runtime shuts down. WINNOW_TEST_SIMD holds the CPU to "avx2" or "portable".
class Devices : public testing::Environment {
 public:
  void SetUp() override {
    if (const char* simd = std::getenv("WINNOW_TEST_SIMD")) {
      hwy::DisableTargets(~(HWY_SCALAR | HWY_EMU128 | (std::string_view(simd) == "avx2" ? HWY_AVX2 : 0)));
    }
  }
  void TearDown() override { open.clear(); }

  std::map<DeviceKind, std::unique_ptr<Device>> open;
};

Devices& devices = *static_cast<Devices*>(testing::AddGlobalTestEnvironment(new Devices));

}  // namespace

Device& SharedDevice(DeviceKind kind) {
  std::unique_ptr<Device>& device = devices.open[kind];
  if (device == nullptr) device = OpenTestDevice(kind);
  return *device;
}

bool IsPoison(const void* data, size_t bytes) {
  const auto* first = static_cast<const uint8_t*>(data);
  return std::all_of(first, first + bytes, [](uint8_t byte) { return byte == 0xFF; });
}

GuardedMemory::GuardedMemory(Device& device, size_t bytes, const char* name)
    : device_(device), bytes_(bytes), name_(name), buffer_(device.Allocate(bytes + 2 * kGuardBytes)) {
  device.Fill(data() - kGuardBytes, 0xFF, kGuardBytes);
  device.Fill(data() + bytes, 0xFF, kGuardBytes);
}

GuardedMemory::~GuardedMemory() {
  if (buffer_ == nullptr || std::uncaught_exceptions() > 0) return;
  try {
    std::vector<std::byte> query_tiles(2 * kGuardBytes);
    device_.Download(query_tiles.data(), data() - kGuardBytes, kGuardBytes);
    device_.Download(query_tiles.data() + kGuardBytes, data() + bytes_, kGuardBytes);
    device_.Synchronize();
    EXPECT_TRUE(IsPoison(query_tiles.data(), kGuardBytes)) << "something wrote before " << name_;
    EXPECT_TRUE(IsPoison(query_tiles.data() + kGuardBytes, kGuardBytes)) << "something wrote after " << name_;
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

}  // namespace winnow::test
