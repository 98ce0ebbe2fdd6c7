#pragma once

#include <memory>
#include <optional>
#include <string>

#include "device/cuda/fp4_library.h"
#include "device/device.h"

namespace winnow {

// Nothing if this build can run on that GPU.
std::optional<std::string> WhyCudaIsUnusable(int gpu);

// Any GPU can be given a library to use in place of Blackwell's cuBLASLt, which is how the kernels around it are
// tested.
std::unique_ptr<Device> OpenCudaDevice(const DeviceOptions& options, const cuda::Fp4Library& fp4_library = {});

namespace cuda {

class Stream;

// The queue of a device that OpenCudaDevice made. Its GPU becomes the calling thread's current one.
Stream& SelectStream(Device& device);

}  // namespace cuda
}  // namespace winnow
