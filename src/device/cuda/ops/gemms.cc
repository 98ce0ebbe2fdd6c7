#include "device/cuda/ops/gemms.h"

#include <algorithm>
#include <optional>

namespace winnow::cuda {

Gemm Unsplit(const Matrix& matrix, int rows, const GemmInput& input, const GemmOutput& output) {
  return {.weights = Packed(matrix),
          .rows = rows,
          .input = input,
          .output = output,
          .input_format = InputFormat(matrix.shape)};
}

Gemm Linear(const Matrix& matrix, int rows, const GemmInput& input, const GemmOutput& output) {
  Gemm gemm = Unsplit(matrix, rows, input, output);
  gemm.splits = ChooseSplits(matrix.shape, 1);
  return gemm;
}

Gemm GateUp(const MlpWeights& mlp, int rows, const Normed& x, Bf16* out, int row_stride) {
  return Linear(mlp.gate_up, rows, From(x),
                {.epilogue = Epilogue::kGated, .limit = mlp.limit, .values = out, .row_stride = row_stride});
}

Gemm PerHead(const Matrix& matrices, int rows, const GemmInput& input, const GemmOutput& output) {
  Gemm gemm = Unsplit(matrices, rows, input, output);
  gemm.batches = matrices.shape.count;
  gemm.input_format = WeightFormat::kBf16;
  gemm.splits = ChooseSplits(matrices.shape, matrices.shape.count);
  return gemm;
}

GemmKernel Choose(const Gpu& gpu, const Workspace& space, const std::vector<Gemm>& gemms) {
  std::vector<GemmSize> sizes(gemms.size());
  std::ranges::transform(gemms, sizes.begin(), &Gemm::Size);
  return ChooseGemm(gpu, gemms.empty() ? 0 : gemms.front().rows, sizes, space.partial_floats);
}

// Its outputs are BF16, so it leaves those that must be floats.
bool SuitsLibrary(const Gpu& gpu, const Workspace& space, const Gemm& gemm, int rows, int matrices) {
  const std::optional<WeightFormat> format = space.library_formats.For(gemm.input_format);
  return format && gemm.output.epilogue != Epilogue::kFloat && SuitsLibrary(gpu, *format, gemm.Size(), rows, matrices);
}

void Launch(Stream& stream, const Workspace& space, const GemmKernel& kernel, std::vector<Gemm> gemms) {
  const auto is_for_library = [&](const Gemm& gemm) {
    return gemm.groups.expert != nullptr ? gemm.groups.size == kLibraryGroupRows
                                         : SuitsLibrary(stream.gpu(), space, gemm, gemm.rows, 1);
  };
  for (const Gemm& gemm : gemms) {
    const std::optional<WeightFormat> format = space.library_formats.For(gemm.input_format);
    if (format && is_for_library(gemm)) LaunchLibraryGemm(stream, *space.library, *format, space.library_memory, gemm);
  }
  std::erase_if(gemms, is_for_library);
  LaunchGemms(stream, kernel, gemms,
              {space.row_scales, space.finished_blocks, space.partial_sums, space.fp8_inputs, space.fp8_scales});
}

void Launch(Stream& stream, const Workspace& space, const std::vector<Gemm>& gemms) {
  Launch(stream, space, Choose(stream.gpu(), space, gemms), gemms);
}

}  // namespace winnow::cuda
