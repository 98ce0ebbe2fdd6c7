// Blackwell in data centres, where two multiprocessors share each MMA.

#include "device/cuda/cutlass/grouped_gemm.cuh"

namespace winnow::cuda {
namespace {

template <WeightFormat kFormat, typename Mainloop, int kRows>
using Tuning = grouped::Tuning<cutlass::arch::Sm100, kFormat, Mainloop,
                               cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm, 256, kRows, 2>;

}  // namespace

void LaunchSm100Cutlass(const LibraryGemm& gemm) {
  grouped::Launch<Tuning<WeightFormat::kBf16, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100, 256>,
                  Tuning<WeightFormat::kFp8, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise2SmSm100, 128>,
                  Tuning<WeightFormat::kFp4, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100, 256>>(gemm);
}

}  // namespace winnow::cuda
