#pragma once

#include <functional>
#include <memory>

#include "device/cuda/dispatch.h"
#include "device/device.h"

// Before a path that no test could run is trusted, it must agree with the portable kernels on a small model of its own.
// Both checks log a warning where it does not, and replace the workspace.
namespace winnow::cuda {

// Returns the first if the two give the same bits, and otherwise the second.
std::unique_ptr<Device> TunedOrPortable(std::unique_ptr<Device> tuned, std::unique_ptr<Device> portable);

// Reserves a device's workspace, with its library in use in just those formats.
using Reserve = std::function<void(const Workload&, const LibraryFormats&)>;

// Whether the library's results in `format` are the portable kernels', but for the rounding of that format. It takes
// experts that have `expert_rows` rows each.
bool PassesLibraryCheck(Device& device, WeightFormat format, int expert_rows, const Reserve& reserve);

}  // namespace winnow::cuda
