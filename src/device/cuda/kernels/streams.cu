// Hyper-connections.

#include <algorithm>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/rowwise.h"

namespace winnow::cuda {
namespace {

constexpr int kStreamThreads = 256;
constexpr int kStreamWarps = kStreamThreads / kWarpSize;

// The kernels that write the streams take tiles of rows, in a grid of [shares of the tiles, parts]. A thread has eight
// columns of each stream in two rows, which are its part of an MMA's operand as they are.
constexpr int kStreamTileRows = 16;
constexpr int kOwnRows = 2;
static_assert(Streams::kPartColumns == kStreamWarps * 32 && kStreamThreads == kStreamTileRows * kStreams * kStreams);

using StreamTile = uint4[kOwnRows][kStreams];

__device__ int PartColumn() { return blockIdx.y * Streams::kPartColumns + Warp() * 32 + Lane() % 4 * 8; }
__device__ int TileRow(int own) { return Lane() / 4 + own * 8; }
__device__ uint4 LoadEight(const Bf16* from) { return __ldcg(reinterpret_cast<const uint4*>(from)); }

// Stores tiles, and multiplies each by this part of the next sublayer's `mix`.
class StreamWriter {
 public:
  static constexpr int kOutputTiles = kStreamMixes / 8;
  static constexpr size_t kSharedBytes = kOutputTiles * kStreams * kStreamThreads * sizeof(uint4);

  __device__ StreamWriter(const Streams& streams, int rows, const Bf16* mix)
      : streams_(streams), rows_(rows), mixes_(mix != nullptr) {
#pragma unroll
    for (int i = 0; i < kOutputTiles * kStreams && mixes_; ++i) {
      const int line = (i / kStreams * 8 + Lane() / 4) * kStreams + i % kStreams;
      CopyAsync(&Weights(i / kStreams, i % kStreams), mix + line * streams.width + PartColumn());
    }
    CommitCopies();
  }

  // The whole block calls it.
  __device__ void Write(int first_row, const StreamTile& tile) const {
#pragma unroll
    for (int i = 0; i < kOwnRows * kStreams; ++i) {
      const int row = first_row + TileRow(i / kStreams);
      auto* const out = reinterpret_cast<uint4*>(streams_.Stream(row, i % kStreams) + PartColumn());
      if (row < rows_) *out = tile[i / kStreams][i % kStreams];
    }
    __shared__ float by_warp[kStreamWarps][kStreamTileRows][Streams::kSums];
    __syncthreads();  // The last tile's may still be read.
    if (!mixes_) return;
    AwaitCopies<0>();
    Multiply(tile, by_warp[Warp()]);
    __syncthreads();
    for (int i = threadIdx.x; i < min(kStreamTileRows, rows_ - first_row) * Streams::kSums; i += kStreamThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& sums : by_warp) sum += sums[i / Streams::kSums][i % Streams::kSums];
      streams_.Sums(first_row + i / Streams::kSums, blockIdx.y)[i % Streams::kSums] = sum;
    }
  }

 private:
  // The thread's own.
  static __device__ uint4& Weights(int output_tile, int stream) {
    return reinterpret_cast<uint4*>(DynamicShared())[(output_tile * kStreams + stream) * kStreamThreads + threadIdx.x];
  }

  __device__ void Multiply(const StreamTile& tile, float (&out)[kStreamTileRows][Streams::kSums]) const {
    float sums[kOutputTiles][4] = {};
    float squares[kOwnRows][4] = {};  // Each row times itself is on a diagonal.
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint4 top = tile[0][stream];
      const uint4 bottom = tile[1][stream];
      const auto add = [&](float(&to)[4], uint4 columns) {
        Mma(to, {top.x, bottom.x, top.y, bottom.y}, columns.x, columns.y);
        Mma(to, {top.z, bottom.z, top.w, bottom.w}, columns.z, columns.w);
      };
#pragma unroll
      for (int i = 0; i < kOutputTiles; ++i) add(sums[i], Weights(i, stream));
      add(squares[0], top);
      add(squares[1], bottom);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = Lane() % 4 * 2 + i % 2;
      float* const row = out[TileRow(i / 2)];
#pragma unroll
      for (int j = 0; j < kOutputTiles; ++j) row[8 * j + column] = sums[j][i];
      if (column == Lane() / 4) row[kStreamMixes] = squares[i / 2][i];
    }
  }

  const Streams& streams_;
  int rows_;
  bool mixes_;
};

__global__ __launch_bounds__(kStreamThreads) void GatherStreamsKernel(const __grid_constant__ GatherStreamsOp op) {
  const StreamWriter writer(op.streams, op.rows, op.next_mix);
  AwaitPredecessor();
  for (int first = blockIdx.x * kStreamTileRows; first < op.rows; first += gridDim.x * kStreamTileRows) {
    StreamTile tile = {};
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const int row = first + TileRow(own);
      const int source = row >= op.rows ? -1 : op.index != nullptr ? op.index[row] : row;
      const Bf16* const from = op.source + int64_t{source} * op.source_width + PartColumn();
#pragma unroll
      for (int i = 0; i < kStreams && source >= 0; ++i)
        tile[own][i] = LoadEight(from + i * op.streams.width % op.source_width);
    }
    writer.Write(first, tile);
  }
}

// Each run of 16 lanes has a row's logits, and lane from * kStreams + to gets that entry of its matrix.
__device__ float StreamMatrixEntry(const StreamMixer& mixer, float logit) {
  static_assert(kStreams == 4);
  const auto divided = [&](float entry, int stride) {
    const float pair = entry + ShuffleXor(entry, stride);
    return __fdividef(entry, pair + ShuffleXor(pair, 2 * stride) + mixer.epsilon);
  };
  float entry = __expf(logit - WarpReduce<kStreams>(logit, Max{}));
  entry = divided(entry / WarpReduce<kStreams>(entry, Add{}) + mixer.epsilon, kStreams);
  for (int i = 1; i < mixer.sinkhorn_iterations; ++i) entry = divided(divided(entry, 1), kStreams);
  return entry;
}

// weights[from][to], with the sublayer's output after the streams.
using StreamUpdate = float[kStreams + 1][kStreams];

__device__ void Update(const StreamUpdate& weights, uint4 output, uint4 (&streams)[kStreams]) {
  float4 low[kStreams + 1], high[kStreams + 1];
#pragma unroll
  for (int from = 0; from <= kStreams; ++from) {
    const uint4 eight = from < kStreams ? streams[from] : output;
    low[from] = UnpackBf16(uint2{eight.x, eight.y});
    high[from] = UnpackBf16(uint2{eight.z, eight.w});
  }
  const auto mixed = [&](const float4(&values)[kStreams + 1], int to) {
    float4 sum = {};
#pragma unroll
    for (int from = 0; from <= kStreams; ++from) sum = Fma(values[from], weights[from][to], sum);
    return PackBf16(sum);
  };
#pragma unroll
  for (int to = 0; to < kStreams; ++to) {
    const uint2 first = mixed(low, to);
    const uint2 second = mixed(high, to);
    streams[to] = {first.x, first.y, second.x, second.y};
  }
}

// The logits and the streams were there before the sublayer began, so Sinkhorn's iteration overlaps its last kernel.
__global__ __launch_bounds__(kStreamThreads, 2) void UpdateStreamsKernel(const __grid_constant__ UpdateStreamsOp op) {
  alignas(16) __shared__ StreamUpdate updates[kStreamTileRows];
  const int last_row = op.rows.count - 1;
  const StreamWriter writer(op.streams, op.rows.count, op.next_mix);
  for (int first = blockIdx.x * kStreamTileRows; first <= last_row; first += gridDim.x * kStreamTileRows) {
    const int entry = threadIdx.x % (kStreams * kStreams);
    const int of_row = threadIdx.x / (kStreams * kStreams);
    const float* const logits = op.streams.Logits(min(first + of_row, last_row));
    const float matrix_logit = __ldcg(logits + StreamMixer::kMatrix + entry);
    const float output_logit = __ldcg(logits + StreamMixer::kOutput + entry % kStreams);
    StreamTile tile = {};
#pragma unroll
    for (int i = 0; i < kOwnRows * kStreams; ++i) {
      const int row = first + TileRow(i / kStreams);
      if (row <= last_row)
        tile[i / kStreams][i % kStreams] = LoadEight(op.streams.Stream(row, i % kStreams) + PartColumn());
    }
    const auto output = [&](int own) {
      return op.output + int64_t{min(first + TileRow(own), last_row)} * op.streams.width + PartColumn();
    };
    for (int own = 0; own < kOwnRows; ++own) PrefetchToL2(output(own));
    updates[of_row][entry / kStreams][entry % kStreams] = StreamMatrixEntry(op.mixer, matrix_logit);
    if (entry < kStreams) updates[of_row][kStreams][entry] = 2 * Sigmoid(output_logit);
    __syncthreads();
    AwaitPredecessor();
    const uint4 outputs[kOwnRows] = {LoadEight(output(0)), LoadEight(output(1))};
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) Update(updates[TileRow(own)], outputs[own], tile[own]);
    writer.Write(first, tile);
  }
}

// A whole warp calls it, and lane i gets logit i.
__device__ float StreamLogit(const Streams& streams, int row, float scale, float bias) {
  float sum = 0;
  Sweep<16>(
      0, streams.Parts(), 1, [&](int part) { return __ldcg(streams.Sums(row, part) + min(Lane(), kStreamMixes)); },
      [&](int /*part*/, float partial) { sum += partial; });
  const float squares = __shfl_sync(kAllLanes, sum, kStreamMixes);
  return sum * rsqrtf(squares / (kStreams * streams.width) + streams.norm_epsilon) * scale + bias;
}

// The grid is [rows, shares of a row], and a thread takes four columns.
__global__ __launch_bounds__(kStreamThreads) void CollapseStreamsKernel(const __grid_constant__ CollapseStreamsOp op) {
  __shared__ float weights[kStreams];
  const int row = blockIdx.x;
  const int column = (blockIdx.y * kStreamThreads + threadIdx.x) * 4;
  const bool has_columns = column < op.streams.width;
  const HiddenStore store({.normed = op.out.normed}, op.norm, /*add=*/false, has_columns ? row : -1, column);
  const StreamMixer& mixer = op.mixer;
  const bool has_logit = mixer.mix != nullptr && threadIdx.x < kStreamMixes;
  const float scale = has_logit ? mixer.Scale(Lane()) : 0;
  const float bias = has_logit ? mixer.bias[Lane()] : 0;
  AwaitPredecessor();
  uint2 streams[kStreams] = {};
#pragma unroll
  for (int i = 0; i < kStreams && has_columns; ++i) {
    streams[i] = __ldcg(reinterpret_cast<const uint2*>(op.streams.Stream(row, i) + column));
  }
  float weight = 1.0F / kStreams;
  if (mixer.mix != nullptr && Warp() == 0) {
    const float logit = StreamLogit(op.streams, row, scale, bias);
    if (has_logit && blockIdx.y == 0) op.streams.Logits(row)[Lane()] = logit;
    weight = Sigmoid(logit) + mixer.epsilon;
  }
  if (threadIdx.x < kStreams) weights[threadIdx.x] = weight;
  __syncthreads();
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) sum = Fma(UnpackBf16(streams[i]), weights[i], sum);
  store.Replace(UnpackBf16(PackBf16(sum)));
  if (has_columns) Store4(op.out.residual + int64_t{row} * op.streams.width + column, float4{});
}

// A block takes several tiles of a large pass, so that it loads its weights less often.
Grid TileGrid(int rows, const Streams& streams) {
  constexpr int kMostShares = 128;
  return {dim3(std::min(CeilDiv(rows, kStreamTileRows), kMostShares), streams.Parts()), kStreamThreads,
          StreamWriter::kSharedBytes};
}

}  // namespace

void LaunchRowwise(Stream& stream, const GatherStreamsOp& op) {
  stream.Launch(GatherStreamsKernel, TileGrid(op.rows, op.streams), op);
}

void LaunchRowwise(Stream& stream, const CollapseStreamsOp& op) {
  stream.Launch(CollapseStreamsKernel,
                {dim3(op.rows.count, CeilDiv(op.streams.width, 4 * kStreamThreads)), kStreamThreads}, op);
}

void LaunchRowwise(Stream& stream, const UpdateStreamsOp& op) {
  stream.Launch(UpdateStreamsKernel, TileGrid(op.rows.count, op.streams), op);
}

}  // namespace winnow::cuda
