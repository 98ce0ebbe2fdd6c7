#pragma once

#include <memory>

#include "device/device.h"

// Before a path that no test could run is trusted, it must agree with the portable kernels on a small model of its own.
// Both checks log a warning where it does not, and replace the workspace.
namespace winnow::cuda {

// Returns the first if the two give the same bits, and otherwise the second.
std::unique_ptr<Device> TunedOrPortable(std::unique_ptr<Device> tuned, std::unique_ptr<Device> portable);

// Whether its results with Workload::fp4_activations are those without, but for the rounding of activations to FP4.
bool PassesFp4Check(Device& device);

}  // namespace winnow::cuda
