// A GEMM on FP4 tensor cores. These kernels put its two sides into a library's layout, and give its results their
// epilogue. Each group of an expert's rows is a batch with its own copy of the weights, so the host need not know how
// the rows were routed.

#include "device/cuda/kernels/gemm/common.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;
constexpr float kFp4Max = 6;

// Some groups of kFp4Rows rows.
struct Pass {
  Gemm gemm;
  Fp4Gemm staged;
  EpilogueRow* epilogue_rows;  // [groups, kFp4Rows]
  int first_group;

  __device__ GemmBlock Group(int index) const { return {gemm, 0, 0, first_group + index}; }
};

// The grid is [tiles, batches], and a warp takes a unit at a time.
__global__ __launch_bounds__(kWarps* kWarpSize) void UnpackWeightsKernel(const __grid_constant__ Pass pass) {
  AwaitPredecessor();
  const PackedMatrix& from = pass.gemm.weights;
  const Fp4Matrices& to = pass.staged.weights;
  const int cols = pass.staged.cols;
  const int tile = blockIdx.x;
  const int matrix = pass.Group(blockIdx.y).MatrixIndex();
  if (matrix < 0) return;
  auto* const bytes = reinterpret_cast<uint8_t*>(to.codes) + int64_t{blockIdx.y} * to.rows * (cols / 2);
  Fp8* const scales = to.scales + blockIdx.y * Fp4ScaleCount(to.rows, cols);
  for (int unit = Warp(); unit < from.units; unit += kWarps) {
    const uint4 piece = reinterpret_cast<const uint4*>(from.Codes(matrix, tile, unit))[Lane()];
    const uint32_t words[kLaneOctets] = {piece.x, piece.y, piece.z, piece.w};
    const auto& record = *reinterpret_cast<const Fp4Record*>(from.Record(matrix, tile, unit));
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      const int row = tile * kTileRows + i % 2 * kOctet + Lane() / 4;
      const int col = unit * kUnitCols + i / 2 * 32 + Lane() % 4 * kOctet;
      const uint32_t pairs = UnpackFp4(words[i]);
#pragma unroll
      for (int j = 0; j < kOctet; j += 2) bytes[(int64_t{row} * cols + SourceColumn(col + j)) / 2] = pairs >> 4 * j;
      if (col % kFp4Group == 0)
        scales[Fp4ScaleIndex(row, col / kFp4Group, cols)] = record.scales[Lane() / 4][i][Lane() / 2 % 2];
    }
  }
}

// The nearest code, and of two the even one.
__device__ uint32_t ToFp4(float value) {
  const float size = fabsf(value);
  const int code =
      (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) + (size > 2.5F) + (size >= 3.5F) + (size > 5);
  return code | (value < 0 ? 8 : 0);
}

// A warp takes a row, and a lane 16 values at a time.
__global__ __launch_bounds__(kWarps* kWarpSize) void QuantizeInputsKernel(const __grid_constant__ Pass pass) {
  AwaitPredecessor();
  const int line = blockIdx.x * kWarps + Warp();
  const int cols = pass.staged.cols;
  const GemmBlock block = pass.Group(line / kFp4Rows);
  const int output_row = block.OutputRow(kFp4Rows, line % kFp4Rows);
  EpilogueRow* epilogue_args = pass.epilogue_rows + line;
  const EpilogueRow found = EpilogueRowOf(block, output_row);
  if (Lane() == 0) *epilogue_args = found;
  if (output_row < 0) return;

  const Bf16* x = block.Input(block.InputRow(output_row), 0);
  float peak = 0x1p-100F;
  for (int col = Lane() * 4; col < cols; col += kWarpSize * 4) peak = fmaxf(peak, MaxMagnitude(Load4(x + col)));
  const float row_scale = WarpMax(peak) / (kFp4Max * kFp8Max);
  if (Lane() == 0) epilogue_args->scale *= row_scale;

  for (int group = Lane(); group < cols / kFp4Group; group += kWarpSize) {
    float4 values[kFp4Group / 4];
    float group_peak = 0;
#pragma unroll
    for (int i = 0; i < kFp4Group / 4; ++i) {
      values[i] = Load4(x + group * kFp4Group + 4 * i);
      group_peak = fmaxf(group_peak, MaxMagnitude(values[i]));
    }
    const Fp8 scale = ToFp8(group_peak / (kFp4Max * row_scale));
    const float inverse = scale.bits == 0 ? 0 : 1 / (ToFloat(scale) * row_scale);
    const auto four = [&](int i) {
      const float4 scaled = values[i] * inverse;
      return ToFp4(scaled.x) | ToFp4(scaled.y) << 4 | ToFp4(scaled.z) << 8 | ToFp4(scaled.w) << 12;
    };
    reinterpret_cast<uint2*>(pass.staged.inputs.codes)[int64_t{line} * (cols / kFp4Group) + group] = {
        four(0) | four(1) << 16, four(2) | four(3) << 16};
    pass.staged.inputs.scales[Fp4ScaleIndex(line, group, cols)] = scale;
  }
}

// The grid is [runs of kMmaRows rows, runs of kWarps tiles].
__global__ __launch_bounds__(kWarps* kWarpSize) void Fp4EpilogueKernel(const __grid_constant__ Pass pass) {
  AwaitPredecessor();
  const int line = blockIdx.x * kMmaRows + Lane() / 4;
  const int tile = blockIdx.y * kWarps + Warp();
  const int col = Lane() % 4 * 4;
  const GemmBlock block = pass.Group(line / kFp4Rows);
  const PackedMatrix& weights = pass.gemm.weights;
  if (block.MatrixIndex() < 0 || tile >= weights.tiles) return;
  const float4 sums = Load4(pass.staged.out + (int64_t{line} * weights.tiles + tile) * kTileRows + col);
  StoreTile(block, tile, pass.epilogue_rows[line], sums * weights.factors[block.MatrixIndex()].scales[col / kOctet]);
}

// Returns how many bytes its arrays take.
size_t LayOut(Pass& pass, int groups, std::byte* memory) {
  size_t next = 0;
  const auto take = [&]<typename T>(T*& array, size_t count) {
    array = reinterpret_cast<T*>(memory + next);
    next += count * sizeof(T);  // Each is a multiple of 256.
  };
  Fp4Gemm& staged = pass.staged;
  staged.cols = pass.gemm.weights.units * kUnitCols;
  staged.batches = pass.gemm.groups.expert != nullptr ? groups : 1;
  staged.weights.rows = pass.gemm.weights.tiles * kTileRows;
  staged.inputs.rows = groups / staged.batches * kFp4Rows;
  for (Fp4Matrices* side : {&staged.weights, &staged.inputs}) {
    take(side->codes, static_cast<size_t>(staged.batches) * side->rows * staged.cols / 2);
    take(side->scales, staged.batches * Fp4ScaleCount(side->rows, staged.cols));
  }
  take(pass.epilogue_rows, static_cast<size_t>(groups) * kFp4Rows);
  take(staged.out, static_cast<size_t>(groups) * kFp4Rows * staged.weights.rows);
  return next;
}

}  // namespace

void LaunchFp4Gemm(Stream& stream, const Fp4Library& library, std::byte* memory, const Gemm& gemm) {
  Pass pass = {gemm, {.scratch = memory, .stream = stream.handle()}};
  std::byte* const staging = memory + kFp4ScratchBytes;
  const size_t one = LayOut(pass, 1, staging);
  const auto most = static_cast<int>(1 + (kFp4StagingBytes - one) / (LayOut(pass, 2, staging) - one));
  const int all = gemm.Groups(kFp4Rows);
  constexpr int kThreads = kWarps * kWarpSize;
  for (pass.first_group = 0; pass.first_group < all; pass.first_group += most) {
    const int groups = std::min(most, all - pass.first_group);
    LayOut(pass, groups, staging);
    stream.Launch(UnpackWeightsKernel, {dim3(gemm.weights.tiles, pass.staged.batches), kThreads}, pass);
    stream.Launch(QuantizeInputsKernel, {dim3(groups * kFp4Rows / kWarps), kThreads}, pass);
    library(pass.staged);
    stream.Fence();
    stream.Launch(Fp4EpilogueKernel,
                  {dim3(groups * kFp4Rows / kMmaRows, CeilDiv(gemm.weights.tiles, kWarps)), kThreads}, pass);
  }
}

}  // namespace winnow::cuda
