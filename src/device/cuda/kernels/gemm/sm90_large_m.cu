// Hopper's large-M GEMM with BF16 activations, for weights of any format.

#include "device/cuda/kernels/gemm/sm90_large_m.cuh"

#include <algorithm>
#include <numeric>
#include <vector>

#include "device/cuda/kernels/gemm/variable_n_wgmma.cuh"
#include "device/cuda/kernels/quant/rounded_weights.cuh"

namespace winnow::cuda {
namespace large_m {
namespace {

#if WINNOW_HOPPER

class DequantizingMainloop {
 public:
  static constexpr int kRegisters = 216;

  __device__ explicit DequantizingMainloop(const Params& params)
      : params_(params), shared_(params), common_(shared_.common()) {}

  __device__ __forceinline__ void Run(const PackedMatrix& weights, const JobHeader& job, Sums& sums) {
    WithDequantizer<Dequantizers::kAll>(weights,
                                        [&]<typename Format>(std::type_identity<Format>)
                                            __attribute__((always_inline)) { Multiply<Format>(weights, job, sums); });
  }

 private:
  // One warpgroup decodes while the other's MMAs run.
  template <typename Format>
  __device__ __forceinline__ void Multiply(const PackedMatrix& weights, const JobHeader& job, Sums& sums) {
    const Format dequantizer(weights, job.matrix);
    const int tile = min(job.first_tile + Warp(), weights.tiles - 1);
    const int units = Uniform(weights.units);
    const bool bf16_scales = Uniform(weights.scale_type == ScaleType::kBf16);
    const int warp = InRegister(Warp());
    const int lane = InRegister(Lane());
    const int first_read = InRegister(shared_.CodesOffset(Warp()) + Lane() * sizeof(uint4));
    const int width = Uniform((job.rows - 1) / kJobRowStep);
    const SharedOperand first_inputs(shared_.Inputs(0));
#pragma unroll 1
    for (int unit = 0; unit < units; ++unit) {
      const SharedOperand inputs = first_inputs + stage_.slot * (params_.ring.stage_bytes >> 4) * 16;
      common_.stage_barriers.filled[stage_.slot].Await(stage_.phase);
      const auto* codes = reinterpret_cast<const uint4*>(shared_.Stage(stage_.slot) + first_read);
      const Operands operands =
          RoundedWeights(dequantizer, bf16_scales, {codes, shared_.Record(stage_.slot, warp), tile, unit});
      PartialMma(width, sums, operands.steps, inputs, unit > 0);
      if (lane == 0) common_.stage_barriers.emptied[stage_.slot].Arrive();
      stage_.Advance(params_.ring.stages);
    }
  }

  const Params& params_;
  SharedMemory shared_;
  Common& common_;
  PipelineState stage_;
};

#endif

__global__ __launch_bounds__(kThreads, 1) void LargeMGemmKernel(const __grid_constant__ Params params) {
#if WINNOW_HOPPER
  RunBlock<DequantizingMainloop>(params);
#endif
}

}  // namespace
}  // namespace large_m

void LaunchLargeMGemms(Stream& stream, std::vector<Gemm> gemms, unsigned* claimed_jobs) {
  int unit_bytes = 0;
  for (Gemm& gemm : gemms) {
    unit_bytes = std::max(unit_bytes, UnitBytes(gemm.weights.format));
    const Hidden& hidden = gemm.output.hidden;
    if (gemm.output.epilogue == Epilogue::kHidden && hidden.normed.values == nullptr) {
      gemm.output = {.epilogue = Epilogue::kBf16, .values = hidden.residual, .row_stride = hidden.normed.width};
    }
  }
  const Gemm& first = gemms.front();
  const ExpertGroups& groups = gemms.back().groups;
  int row_jobs = 0;
  for (const Gemm& gemm : gemms) row_jobs += CeilDiv(gemm.weights.tiles, kLargeMTiles) * gemm.batches;
  const GemmKernel kernel = {
      GemmKind::kLargeM, groups.expert != nullptr ? groups.size : ChooseLargeMRows(stream.gpu(), first.rows, row_jobs)};
  large_m::Params params = {.list = ListGemms(stream.gpu(), kernel, gemms),
                            .ring = ChooseLargeMRing(stream.gpu(), kernel.rows, unit_bytes),
                            .rows = kernel.rows,
                            .run_jobs = 1,
                            .claimed_runs = claimed_jobs};
  // Jobs of few units are claimed several at a time. With a stage for each unit, their rows then stay where they are.
  int common_blocks = 0;
  for (int i = 0; i < params.list.count; ++i)
    common_blocks = std::gcd(common_blocks, params.list.entries[i].tile_blocks.value());
  const int units = gemms.back().weights.units;
  params.run_jobs = ChooseRunJobs(stream.gpu(), units, params.list.blocks, common_blocks);
  if (params.run_jobs > 1 && units >= 3) params.ring.stages = std::min(params.ring.stages, units);
  for (int i = 0; i < params.list.count; ++i) {
    const Gemm& gemm = gemms[i];
    const GemmInput& input = gemm.input;
    const int cols = (gemm.batches - 1) * input.batch_stride + gemm.weights.units * kUnitCols;
    params.boxed[i] = gemm.groups.pairs == nullptr && input.index == nullptr &&
                      DescribeRows(params.maps[i], input.x.values, gemm.rows, cols, input.row_stride, kernel.rows);
  }
  const int blocks = std::min(params.list.blocks / params.run_jobs, stream.gpu().multiprocessors);
  const Grid grid = {dim3(blocks), large_m::kThreads, params.ring.shared_bytes};
  if (first.OnFp8Cores()) return large_m::LaunchFp8(stream, grid, params);
  stream.Launch(large_m::LargeMGemmKernel, grid, params);
}

}  // namespace winnow::cuda
