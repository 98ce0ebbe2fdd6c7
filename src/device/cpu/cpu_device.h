#pragma once

#include <memory>

#include "device/device.h"

namespace winnow {

// 0 threads is one for each core that the process may use.
std::unique_ptr<Device> OpenCpuDevice(int threads);

}  // namespace winnow
