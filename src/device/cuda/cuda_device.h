#pragma once

#include <memory>
#include <optional>
#include <string>

#include "device/device.h"

namespace winnow {

// Nothing if this build can run on that GPU.
std::optional<std::string> WhyCudaIsUnusable(int gpu);

std::unique_ptr<Device> OpenCudaDevice(const DeviceOptions& options);

}  // namespace winnow
