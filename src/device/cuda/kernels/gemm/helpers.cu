// The small kernels that go before or after a GEMM.

#include "device/cuda/kernels/gemm/common.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = kMmaRows;
constexpr int kThreads = kWarps * kWarpSize;

struct RowScalesParams {
  GemmInput input;
  int rows;
  float* scales;
};

// Every job would otherwise read its rows' squares, which are an eighth as large as the rows.
__global__ __launch_bounds__(kThreads) void RowScalesKernel(const RowScalesParams params) {
  AwaitPredecessor();
  const int row = blockIdx.x * kWarps + Warp();
  if (row >= params.rows) return;
  const float scale = InverseRms(params.input.x, params.input.index != nullptr ? params.input.index[row] : row);
  if (Lane() == 0) params.scales[row] = scale;
}

struct QuantizeParams {
  GemmInput input;
  int rows;
  int cols;
  Fp8* codes;
  float* scales;
};

// A row has a warp or a whole block, and a thread takes 16 values at a time. Their pairs are interleaved as a lane's
// codes are, so that both sides of the FP8 MMA have the same order.
template <int kRowThreads>
__global__ __launch_bounds__(kThreads) void QuantizeInputKernel(const QuantizeParams params) {
  AwaitPredecessor();
  const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int thread = threadIdx.x % kRowThreads;
  if (row >= params.rows) return;
  const Normed& x = params.input.x;
  const auto* from = reinterpret_cast<const uint4*>(x.values + int64_t{row} * params.input.row_stride);
  auto* to = reinterpret_cast<uint4*>(params.codes + int64_t{row} * params.cols);
  int peak = 0;
#pragma unroll 4
  for (int i = thread; i < params.cols / kOctet; i += kRowThreads) peak = max(peak, PeakBits(from[i]));
  const auto larger = [](int a, int b) { return max(a, b); };
  peak = kRowThreads == kWarpSize ? WarpReduce(peak, larger) : BlockReduce(peak, 0, larger);
  const float scale = Fp8Scale(__int_as_float(peak));
  const float inverse = 1 / scale;
#pragma unroll 2
  for (int i = thread; i < params.cols / (2 * kOctet); i += kRowThreads) {
    const uint4 low = from[2 * i];
    const uint4 high = from[2 * i + 1];
    const auto word = [&](uint32_t a, uint32_t b) { return PackFp8(UnpackBf16(uint2{a, b}) * inverse); };
    to[i] = {word(low.x, high.x), word(low.y, high.y), word(low.z, high.z), word(low.w, high.w)};
  }
  if (thread >= kWarpSize) return;
  const float inverse_rms = x.squares != nullptr ? InverseRms(x, row) : 1;
  if (thread == 0) params.scales[row] = scale * inverse_rms;
}

// A block takes kMmaRows rows, and a warp one tile of them. The kernel before it writes only the partial sums.
__global__ __launch_bounds__(kThreads) void SplitKReduceKernel(const __grid_constant__ GemmList list) {
  __shared__ EpilogueRow epilogue_rows[kMmaRows];
  __shared__ SumTile turned[kWarps];
  const GemmBlock block = FindBlock(list, blockIdx.x, /*rows_first=*/false);
  const Gemm& gemm = block.gemm;
  const EpilogueRow epilogue_args = EpilogueRowOf(block, block.OutputRow(kMmaRows, Warp()));
  if (Lane() == 0) epilogue_rows[Warp()] = epilogue_args;
  __syncthreads();
  AwaitPredecessor();
  const int tile = block.tile_block * kWarps + Warp();
  if (tile >= gemm.weights.tiles) return;

  const float4* first = PartialSums(gemm, block.batch, tile, block.group);
  float4 parts[kSkinnyWarps];
#pragma unroll
  for (int i = 0; i < kSkinnyWarps; ++i) parts[i] = i < gemm.parts ? first[i * kWarpSize] : float4{};
  float4 total = {};
#pragma unroll
  for (const float4& part : parts) total = total + part;
  StoreSums(block, tile, epilogue_rows[Lane() / 4], total, turned[Warp()]);
}

}  // namespace

void LaunchQuantizeInput(Stream& stream, const Gemm& gemm, Fp8* codes, float* scales) {
  const int cols = gemm.weights.units * kUnitCols;
  const int rows = gemm.rows * gemm.input.lines_per_row;
  const QuantizeParams params = {gemm.input, rows, cols, codes, scales};
  // The rows in flight should fit in L1, since each is read twice.
  if (cols > 2048) return stream.Launch(QuantizeInputKernel<kThreads>, {dim3(rows), kThreads}, params);
  stream.Launch(QuantizeInputKernel<kWarpSize>, {dim3(CeilDiv(rows, kWarps)), kThreads}, params);
}

void LaunchRowScales(Stream& stream, const Gemm& gemm, float* scales) {
  stream.Launch(RowScalesKernel, {dim3(CeilDiv(gemm.rows, kWarps)), kThreads},
                RowScalesParams{gemm.input, gemm.rows, scales});
}

void LaunchSplitKReduce(Stream& stream, const GemmList& parts) {
  GemmList list;
  for (const GemmList::Entry& entry : std::span(parts.entries, parts.count)) {
    list.Add(entry.gemm, CeilDiv(entry.gemm.weights.tiles, kWarps), kMmaRows);
  }
  stream.Launch(SplitKReduceKernel, {dim3(list.blocks), kThreads}, list);
}

}  // namespace winnow::cuda
