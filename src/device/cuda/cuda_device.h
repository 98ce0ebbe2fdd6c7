#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/cuda/gemm_library.h"
#include "device/device.h"

namespace winnow {

struct CudaDriver {
  int version = 0;  // The newest CUDA that it runs: 12040 is 12.4.
  int gpus = 0;
};

// All is 0 without a driver.
CudaDriver FindCudaDriver();

// Nothing if this build can run on that GPU.
std::optional<std::string> WhyCudaIsUnusable(int gpu);

// Any GPU can be given a library to use as Blackwell uses CUTLASS, which is how the kernels around it are tested.
std::unique_ptr<Device> OpenCudaDevice(const DeviceOptions& options, const cuda::GemmLibrary& library = {});

namespace cuda {

class Stream;

// The queue of a device that OpenCudaDevice made. Its GPU becomes the calling thread's current one.
Stream& SelectStream(Device& device);
std::vector<int> GpusOf(std::span<Device* const> devices);

}  // namespace cuda
}  // namespace winnow
