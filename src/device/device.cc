#include "device/device.h"

#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"

namespace winnow {

void ExpectSharedGpus() { setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/1); }

int CountGpus() { return FindCudaDriver().gpus; }

std::unique_ptr<Device> OpenDevice(const DeviceOptions& options) {
  if (options.kind != DeviceKind::kCpu) {
    const std::optional<std::string> obstacle = WhyCudaIsUnusable(options.gpu);
    if (!obstacle) return OpenCudaDevice(options);
    if (options.kind == DeviceKind::kCuda) throw Error("cannot use GPU {}: {}", options.gpu, *obstacle);
    LogInfo("Using the CPU: {}", *obstacle);
  }
  return OpenCpuDevice(options.threads);
}

}  // namespace winnow
