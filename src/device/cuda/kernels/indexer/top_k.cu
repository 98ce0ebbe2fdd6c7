// Top-k over the indexer's scores, with one block for each row.
//
// A long row is first cut into chunks, whose maxima many blocks find. The k best keys all lie in the k chunks with the
// best maxima, ties included, since each of those chunks holds a key that beats anything outside them. So two
// selections over about sqrt(k * length) values replace one over the whole row, and nothing can overflow.

#include <algorithm>

#include "device/cuda/kernels/common/radix_select.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

constexpr int kMaximaThreads = 256;
constexpr int kLongRow = 16384;

struct Params {
  SelectKeysOp op;
  uint32_t* maxima;  // [rows, kMaxScoreChunks] Null if no row is cut.

  __device__ int Length(int row) const {
    const int position = __ldcg(op.rows.position + row);
    return __ldcg(op.rows.slot + row) < 0 ? 0 : position + 1;
  }
  __device__ const float* Scores(int row) const { return op.scores + int64_t{row} * op.stride; }

  // A chunk has 2^bits scores, from one thread's four to one warp's. 0 for a row that is not cut.
  __device__ int ChunkBits(int count) const {
    if (maxima == nullptr || count <= kLongRow || count / 8 <= op.top_k) return 0;
    int bits = (32 - __clz(count / op.top_k)) / 2;
    while (count > int64_t{kMaxScoreChunks} << bits) ++bits;
    return bits <= 7 ? bits : 0;
  }
};

// The grid is [rows, shares of a row].
__global__ __launch_bounds__(kMaximaThreads) void ChunkMaximaKernel(const __grid_constant__ Params params) {
  const int row = blockIdx.x;
  const int count = params.op.Contenders(params.Length(row));
  const int bits = params.ChunkBits(count);
  ReleaseSuccessor();  // The next kernel too reads only the rows until it has waited.
  AwaitPredecessor();
  if (bits == 0) return;
  const int chunk_lanes = 1 << (bits - 2);
  const int quads = CeilDiv(count, 4);
  Sweep(
      blockIdx.y * kMaximaThreads + threadIdx.x, RoundUp(quads, int{kWarpSize}), gridDim.y * kMaximaThreads,
      [&](int quad) { return Load4(params.Scores(row) + 4 * min(quad, quads - 1)); },
      [&](int quad, float4 scores) {
        const auto key = [&](int i, float score) { return 4 * quad + i < count ? OrderedKey(score) : 0; };
        uint32_t best = max(max(key(0, scores.x), key(1, scores.y)), max(key(2, scores.z), key(3, scores.w)));
        for (int mask = 1; mask < chunk_lanes; mask *= 2) best = max(best, ShuffleXor(best, mask));
        if (quad < quads && (quad & (chunk_lanes - 1)) == 0)
          params.maxima[row * kMaxScoreChunks + (quad >> (bits - 2))] = best;
      });
}

// `chosen(i)` is the i-th of the `count` keys that won.
template <typename Chosen>
__device__ void Store(const SelectKeysOp& op, const float* scores, int length, int count, Chosen chosen) {
  const int row = blockIdx.x;
  const bool is_scored = length > op.top_k;
  for (int i = threadIdx.x; i < op.Width(); i += kSelectThreads) {
    op.selection[int64_t{row} * op.Width() + i] = i < count ? chosen(i) : op.Tail(length, i - count);
  }
  if (op.candidates.words == nullptr) return;
  for (int i = threadIdx.x; i < op.candidates.Stride(); i += kSelectThreads) {
    const int key = i < count ? chosen(i) : -1;
    op.candidates.Scores(row, op.shard.rank)[i] = key < 0 ? -INFINITY : is_scored ? scores[key] : 0;
    op.candidates.Positions(row, op.shard.rank)[i] = key < 0 ? -1 : op.shard.Position(key);
  }
}

__global__ __launch_bounds__(kSelectThreads) void SelectKeysKernel(const __grid_constant__ Params params) {
  const int row = blockIdx.x;
  const int length = params.Length(row);
  const int count = params.op.Contenders(length);
  const int top_k = params.op.top_k;
  const float* scores = params.Scores(row);
  AwaitPredecessor();
  if (count <= top_k) return Store(params.op, scores, length, count, [](int i) { return i; });
  // Gathered here first: scattered stores to memory would take a third of the kernel's time.
  auto* chosen = reinterpret_cast<int32_t*>(DynamicShared());  // [top_k]
  const int bits = params.ChunkBits(count);
  if (bits == 0) {
    const auto keys = [=](int i) { return OrderedKeys(Load4(scores + i)); };
    SelectAmong(count, keys).SelectLargest(top_k, [&](int rank, int i) { chosen[rank] = i; });
  } else {
    int32_t* chunks = chosen + top_k;
    const auto maxima = [&](int i) {
      return *reinterpret_cast<const uint4*>(params.maxima + row * kMaxScoreChunks + i);
    };
    SelectAmong(CeilDiv(count, 1 << bits), maxima).SelectLargest(top_k, [&](int rank, int i) { chunks[rank] = i; });
    __syncthreads();
    const auto position = [&](int i) { return (chunks[i >> bits] << bits) + (i & ((1 << bits) - 1)); };
    const auto keys = [&](int i) { return OrderedKeys(Load4(scores + position(i))); };
    const int overhang = max(((chunks[top_k - 1] + 1) << bits) - count, 0);
    SelectAmong((top_k << bits) - overhang, keys).SelectLargest(top_k, [&](int rank, int i) {
      chosen[rank] = position(i);
    });
  }
  __syncthreads();
  Store(params.op, scores, length, top_k, [&](int i) { return chosen[i]; });
}

}  // namespace

void LaunchSelectKeys(Stream& stream, const SelectKeysOp& op, uint32_t* maxima) {
  const int rows = op.rows.count;
  const bool cuts = op.stride > kLongRow && rows > 0 && rows <= kMaxChunkedRows;
  const Params params = {op, cuts ? maxima : nullptr};
  if (cuts) {
    const int shares =
        std::min(CeilDiv(2 * stream.gpu().multiprocessors, rows), CeilDiv(op.stride, 4 * kMaximaThreads));
    stream.Launch(ChunkMaximaKernel, {dim3(rows, shares), kMaximaThreads}, params);
  }
  stream.Launch(SelectKeysKernel, {dim3(rows), kSelectThreads, (cuts ? 2 : 1) * op.top_k * sizeof(int32_t)}, params);
}

}  // namespace winnow::cuda
