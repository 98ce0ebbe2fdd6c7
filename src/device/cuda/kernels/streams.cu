// Hyper-connections. The grid is [rows, parts of a stream], and a thread takes four columns of each stream.

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/rowwise.h"

namespace winnow::cuda {
namespace {

constexpr int kStreamThreads = 256;

__device__ int OwnColumn() { return static_cast<int>(blockIdx.y * kStreamThreads + threadIdx.x) * 4; }

// Where the thread's columns of a stream are, or -1 if it has none.
__device__ int64_t PlaceIn(const Normed& streams, int stream) {
  const int width = streams.width / kStreams;
  return OwnColumn() < width ? int64_t{blockIdx.x} * streams.width + stream * width + OwnColumn() : -1;
}

__device__ float4 LoadStream(const Normed& streams, int stream) {
  const int64_t at = PlaceIn(streams, stream);
  return at >= 0 ? UnpackBf16(__ldcg(reinterpret_cast<const uint2*>(streams.values + at))) : float4{};
}

// A whole warp calls it.
__device__ void StoreStream(const Normed& streams, int stream, float4 values) {
  const int64_t at = PlaceIn(streams, stream);
  values = UnpackBf16(PackBf16(values));
  const float squares = WarpReduce<kNormTile / 4>(Sum(values * values), Add{});
  if (at < 0) return;
  Store4(streams.values + at, values);
  if (at % kNormTile == 0) streams.squares[at / kNormTile] = squares;
}

__global__ __launch_bounds__(kStreamThreads) void GatherStreamsKernel(const __grid_constant__ GatherStreamsOp op) {
  AwaitPredecessor();
  const int width = op.streams.width / kStreams;
  const int source = op.index != nullptr ? op.index[blockIdx.x] : static_cast<int>(blockIdx.x);
  for (int i = 0; i < kStreams; ++i) {
    const int64_t at = int64_t{source} * op.source_width + i * width % op.source_width + OwnColumn();
    StoreStream(op.streams, i, source >= 0 && OwnColumn() < width ? Load4(op.source + at) : float4{});
  }
}

__global__ __launch_bounds__(kStreamThreads) void CollapseStreamsKernel(const __grid_constant__ CollapseStreamsOp op) {
  const int width = op.out.normed.width;
  const int row = blockIdx.x;
  const HiddenStore store({.normed = op.out.normed}, op.norm, /*add=*/false, OwnColumn() < width ? row : -1,
                          OwnColumn());
  AwaitPredecessor();
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) sum = Fma(LoadStream(op.streams, i), op.mixer.InputWeight(row, i), sum);
  store.Replace(UnpackBf16(PackBf16(sum)));
  if (OwnColumn() < width) Store4(op.out.residual + int64_t{row} * width + OwnColumn(), float4{});
}

// The mixes and the streams were there before the sublayer began, so Sinkhorn's iteration overlaps its last kernel.
__global__ __launch_bounds__(kStreamThreads) void UpdateStreamsKernel(const __grid_constant__ UpdateStreamsOp op) {
  __shared__ StreamMixer::Update weights;
  __shared__ float mixes[kStreamMixes];
  if (threadIdx.x < kStreamMixes) mixes[threadIdx.x] = __ldcg(op.mixer.mixes + blockIdx.x * kStreamMixes + threadIdx.x);
  float4 streams[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) streams[i] = LoadStream(op.streams, i);
  __syncwarp();
  StreamMixer mixer = op.mixer;
  mixer.mixes = mixes;
  if (threadIdx.x == 0) weights = mixer.UpdateWeights(0);
  __syncthreads();
  AwaitPredecessor();
  const int width = op.streams.width / kStreams;
  const float4 output = OwnColumn() < width ? Load4(op.output + int64_t{blockIdx.x} * width + OwnColumn()) : float4{};
#pragma unroll
  for (int to = 0; to < kStreams; ++to) {
    float4 sum = output * weights.output[to];
#pragma unroll
    for (int from = 0; from < kStreams; ++from) sum = Fma(streams[from], weights.streams[from][to], sum);
    StoreStream(op.streams, to, sum);
  }
}

Grid StreamGrid(int rows, const Normed& streams) {
  return {dim3(rows, CeilDiv(streams.width / kStreams, 4 * kStreamThreads)), kStreamThreads};
}

}  // namespace

void LaunchRowwise(Stream& stream, const GatherStreamsOp& op) {
  stream.Launch(GatherStreamsKernel, StreamGrid(op.rows, op.streams), op);
}

void LaunchRowwise(Stream& stream, const CollapseStreamsOp& op) {
  stream.Launch(CollapseStreamsKernel, StreamGrid(op.rows.count, op.streams), op);
}

void LaunchRowwise(Stream& stream, const UpdateStreamsOp& op) {
  stream.Launch(UpdateStreamsKernel, StreamGrid(op.rows.count, op.streams), op);
}

}  // namespace winnow::cuda
