#include "device/cuda/gemm_library.h"

#include "base/error.h"

namespace winnow::cuda {

GemmLibrary BuiltLibrary([[maybe_unused]] int capability) {
#ifdef WINNOW_CUTLASS_SM100
  if (capability / 10 == 10) return LaunchSm100Cutlass;
#endif
#ifdef WINNOW_CUTLASS_SM120
  if (capability / 10 == 12) return LaunchSm120Cutlass;
#endif
  return {};
}

void ThrowCutlassError(const char* cause) { throw Error("CUTLASS failed: {}", cause); }

}  // namespace winnow::cuda
