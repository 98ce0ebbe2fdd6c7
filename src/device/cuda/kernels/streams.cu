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

__device__ float Logit(const StreamMixer& mixer, StreamMixer::Group group, int i) {
  return mixer.Logit(blockIdx.x, group, i, [](const float* mix) { return __ldcg(mix); });
}

// A whole warp calls it. Lane from * kStreams + to gets that entry.
__device__ float StreamMatrixEntry(const StreamMixer& mixer) {
  static_assert(kStreams == 4);
  const auto divided = [&](float entry, int stride) {
    const float pair = entry + ShuffleXor(entry, stride);
    return __fdividef(entry, pair + ShuffleXor(pair, 2 * stride) + mixer.epsilon);
  };
  float entry = Logit(mixer, StreamMixer::kMatrix, Lane() % (kStreams * kStreams));
  entry = __expf(entry - WarpReduce<kStreams>(entry, Max{}));
  entry = divided(entry / WarpReduce<kStreams>(entry, Add{}) + mixer.epsilon, kStreams);
  for (int i = 1; i < mixer.sinkhorn_iterations; ++i) entry = divided(divided(entry, 1), kStreams);
  return entry;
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
  float4 streams[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) streams[i] = LoadStream(op.streams, i);
  const StreamMixer& mixer = op.mixer;
  const float weight = mixer.mixes != nullptr
                           ? Sigmoid(Logit(mixer, StreamMixer::kInput, Lane() % kStreams)) + mixer.epsilon
                           : 1.0F / kStreams;
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) sum = Fma(streams[i], __shfl_sync(kAllLanes, weight, i), sum);
  store.Replace(UnpackBf16(PackBf16(sum)));
  if (OwnColumn() < width) Store4(op.out.residual + int64_t{row} * width + OwnColumn(), float4{});
}

// The mixes and the streams were there before the sublayer began, so Sinkhorn's iteration overlaps its last kernel.
__global__ __launch_bounds__(kStreamThreads) void UpdateStreamsKernel(const __grid_constant__ UpdateStreamsOp op) {
  __shared__ float matrix[kWarpSize];
  __shared__ float shares[kWarpSize];
  float4 streams[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) streams[i] = LoadStream(op.streams, i);
  if (Warp() == 0) matrix[Lane()] = StreamMatrixEntry(op.mixer);
  if (Warp() == 1) shares[Lane()] = 2 * Sigmoid(Logit(op.mixer, StreamMixer::kOutput, Lane() % kStreams));
  __syncthreads();
  AwaitPredecessor();
  const int width = op.streams.width / kStreams;
  const float4 output = OwnColumn() < width ? Load4(op.output + int64_t{blockIdx.x} * width + OwnColumn()) : float4{};
#pragma unroll
  for (int to = 0; to < kStreams; ++to) {
    float4 sum = output * shares[to];
#pragma unroll
    for (int from = 0; from < kStreams; ++from) sum = Fma(streams[from], matrix[from * kStreams + to], sum);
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
