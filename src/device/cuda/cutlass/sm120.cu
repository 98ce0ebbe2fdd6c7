// Blackwell in workstations. In BF16 its best instruction is the portable kernels' own.

#include "device/cuda/cutlass/grouped_gemm.cuh"

namespace winnow::cuda {
namespace {

template <WeightFormat kFormat, typename Mainloop>
using Tuning = grouped::Tuning<cutlass::arch::Sm120, kFormat, Mainloop,
                               cutlass::epilogue::collective::EpilogueScheduleAuto, 128, 128, 1, 128>;

}  // namespace

void LaunchSm120Cutlass(const LibraryGemm& gemm) {
  grouped::Launch<Tuning<WeightFormat::kFp8, cutlass::gemm::KernelScheduleSm120Blockwise>,
                  Tuning<WeightFormat::kFp4, cutlass::gemm::collective::KernelScheduleAuto>>(gemm);
}

}  // namespace winnow::cuda
