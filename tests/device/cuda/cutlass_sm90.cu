// The host code that Blackwell's GEMMs take, with Hopper's kernels, so that it can be tested on a Hopper.

#include "device/cuda/cutlass/grouped_gemm.cuh"

namespace winnow::test {
namespace {

template <WeightFormat kFormat, typename Mainloop, int kOutputs>
using Tuning = cuda::grouped::Tuning<cutlass::arch::Sm90, kFormat, Mainloop,
                                     cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative, kOutputs, 128, 2>;

}  // namespace

void LaunchSm90Cutlass(const cuda::LibraryGemm& gemm) {
  cuda::grouped::Launch<
      Tuning<WeightFormat::kBf16, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative, 256>,
      Tuning<WeightFormat::kFp8, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise, 128>>(gemm);
}

}  // namespace winnow::test
