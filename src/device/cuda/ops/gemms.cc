#include "device/cuda/ops/gemms.h"

#include <algorithm>

namespace winnow::cuda {

Gemm Unsplit(const Matrix& matrix, int rows, const GemmInput& input, const GemmOutput& output) {
  return {.weights = Packed(matrix),
          .rows = rows,
          .input = input,
          .output = output,
          .on_fp8_cores = SuitsFp8Cores(matrix.shape),
          .on_fp4_cores = matrix.shape.count == 1 && SuitsFp4Cores(matrix.shape, rows)};
}

Gemm Linear(const Matrix& matrix, int rows, const GemmInput& input, const GemmOutput& output) {
  Gemm gemm = Unsplit(matrix, rows, input, output);
  gemm.splits = ChooseSplits(matrix.shape, 1);
  return gemm;
}

Gemm PerHead(const Matrix& matrices, int rows, const GemmInput& input, const GemmOutput& output) {
  Gemm gemm = Unsplit(matrices, rows, input, output);
  gemm.batches = matrices.shape.count;
  gemm.on_fp8_cores = false;
  gemm.splits = ChooseSplits(matrices.shape, matrices.shape.count);
  return gemm;
}

GemmKernel Choose(const Gpu& gpu, const Workspace& space, const std::vector<Gemm>& gemms) {
  std::vector<GemmSize> sizes(gemms.size());
  std::ranges::transform(gemms, sizes.begin(), &Gemm::Size);
  return ChooseGemm(gpu, gemms.empty() ? 0 : gemms.front().rows, sizes, space.partial_floats);
}

void Launch(Stream& stream, const Workspace& space, const GemmKernel& kernel, std::vector<Gemm> gemms) {
  const auto on_fp4_cores = [&](const Gemm& gemm) { return gemm.on_fp4_cores && space.fp4_library != nullptr; };
  for (const Gemm& gemm : gemms) {
    if (on_fp4_cores(gemm)) LaunchFp4Gemm(stream, *space.fp4_library, space.fp4_memory, gemm);
  }
  std::erase_if(gemms, on_fp4_cores);
  LaunchGemms(stream, kernel, gemms,
              {space.row_scales, space.finished_blocks, space.partial_sums, space.fp8_inputs, space.fp8_scales});
}

void Launch(Stream& stream, const Workspace& space, const std::vector<Gemm>& gemms) {
  Launch(stream, space, Choose(stream.gpu(), space, gemms), gemms);
}

}  // namespace winnow::cuda
