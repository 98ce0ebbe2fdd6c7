// Stands in for the CUDA device in a build without it.

#include "base/error.h"
#include "device/cuda/cuda_device.h"

namespace winnow {

constexpr const char* kReason = "this build has no CUDA support";

CudaDriver FindCudaDriver() { return {}; }

std::optional<std::string> WhyCudaIsUnusable(int /*gpu*/) { return kReason; }

std::unique_ptr<Device> OpenCudaDevice(const DeviceOptions& /*options*/, const cuda::GemmLibrary& /*library*/) {
  throw Error("{}", kReason);
}

cuda::GemmLibrary cuda::BuiltLibrary(int /*capability*/) { return {}; }

}  // namespace winnow
