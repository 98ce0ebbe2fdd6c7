// Hopper's large-M GEMM with FP8 activations. The weights' codes go to the tensor cores as they are, two units in each
// stage. Those cores keep too few bits for a long sum, so each stage's sums are made apart and added in FP32, times the
// weights' scale. That takes registers, and so a job's rows go in parts.

#include "device/cuda/kernels/gemm/sm90_large_m.cuh"

namespace winnow::cuda::large_m {
namespace {

#if WINNOW_HOPPER

class Fp8Mainloop {
 public:
  static constexpr int kRegisters = 224;

  __device__ explicit Fp8Mainloop(const Params& params) : params_(params), shared_(params), common_(shared_.common()) {}

  __device__ __forceinline__ void Run(const PackedMatrix& weights, const JobHeader& job, Sums& sums) {
    if (job.rows > 264) return Multiply<3, 96>(weights, job, sums);
    if (job.rows > 256) return Multiply<3, 88>(weights, job, sums);
    if (job.rows > 240) return Multiply<2, 128>(weights, job, sums);
    if (job.rows > 224) return Multiply<2, 120>(weights, job, sums);
    if (job.rows > 192) return Multiply<2, 112>(weights, job, sums);
    if (job.rows > 160) return Multiply<2, 96>(weights, job, sums);
    if (job.rows > 128) return Multiply<2, 80>(weights, job, sums);
    if (job.rows > 96) return Multiply<1, 128>(weights, job, sums);
    if (job.rows > 64) return Multiply<1, 96>(weights, job, sums);
    if (job.rows > 32) return Multiply<1, 64>(weights, job, sums);
    Multiply<1, 32>(weights, job, sums);
  }

 private:
  static constexpr int kSteps = kFp8StageCols / 32;

  template <int kParts, int kPartRows>
  __device__ __forceinline__ void Multiply(const PackedMatrix& weights, const JobHeader& job, Sums& sums) {
    constexpr int kPartSums = kPartRows / 2;
    const bool by_channel = Uniform(weights.HasTable());
    const int first_read = InRegister(shared_.CodesOffset(Warp()) + Lane() * sizeof(uint4));
    const int warp = InRegister(Warp());
    float2 scales = {};
    if (by_channel) {
      const int output = min(job.first_tile + Warp(), weights.tiles - 1) * kTileRows + Lane() / 4;
      const float* first = weights.table.scales + weights.table.Entry(job.matrix, 0, output);
      scales = {first[0], first[kOctet]};
    }
    uint4 codes[kSteps];
    const auto read_codes = [&] {
      common_.stage_barriers.filled[stage_.slot].Await(stage_.phase);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 piece = reinterpret_cast<const uint4*>(shared_.Stage(stage_.slot) + first_read)[i * kWarpSize];
        codes[i] = {piece.x, piece.z, piece.y, piece.w};
      }
    };
#pragma unroll
    for (int i = 0; i < kParts * kPartSums; ++i) sums[i] = 0;
    float part_sums[kPartSums];
    read_codes();
#pragma unroll 1
    for (int left = Uniform(weights.units); left > 0; --left) {
      const SharedOperand inputs =
          SharedOperand(shared_.Inputs(0)) + stage_.slot * (params_.ring.stage_bytes >> 4) * 16;
      if (!by_channel) scales = *reinterpret_cast<const float2*>(shared_.Record(stage_.slot, warp));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        BeginWgmma(part_sums);
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          WarpgroupMmaFp8(part_sums, codes[i], inputs + (part * kPartRows * sizeof(Line) + 32 * i), i > 0);
        }
        CommitWgmma();
        WaitWgmma(part_sums);
        if (part == kParts - 1) {
          if (IsElected()) common_.stage_barriers.emptied[stage_.slot].Arrive();
          stage_.Advance(params_.ring.stages);
          if (left > 1) read_codes();
        }
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) {
          float& sum = sums[part * kPartSums + i];
          sum = fmaf(part_sums[i], i % 4 < 2 ? scales.x : scales.y, sum);
        }
      }
    }
#pragma unroll
    for (int i = kParts * kPartSums; i < kLargeMRows / 2; ++i) sums[i] = 0;
  }

  const Params& params_;
  SharedMemory shared_;
  Common& common_;
  PipelineState stage_;
};

#endif

__global__ __launch_bounds__(kThreads, 1) void Fp8GemmKernel(const __grid_constant__ Params params) {
#if WINNOW_HOPPER
  RunBlock<Fp8Mainloop>(params);
#endif
}

}  // namespace

void LaunchFp8(Stream& stream, const Grid& grid, const Params& params) { stream.Launch(Fp8GemmKernel, grid, params); }

}  // namespace winnow::cuda::large_m
