#pragma once

#include <memory>

#include "device/device.h"

namespace winnow::cuda {

// For a device that OpenCudaDevice makes.
std::unique_ptr<BenchmarkSupport> MakeBenchmarkSupport(Device& device);

}  // namespace winnow::cuda
