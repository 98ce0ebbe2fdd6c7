// The small steps between the projections and GQA: biases, RoPE and the cache write. A warp does one
// query head of one row, or one head's key and value.

#include <type_traits>

#include "device/cuda/kernels/common/attention_math.cuh"
#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/gqa/gqa.h"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;

struct Params {
  PrepareGqaOp op;
  const float* projections;
  int query_heads;
  int query_jobs;
  int row_jobs;  // The query jobs, then one for each head of the cache.
};

// A lane's share of a head: dimensions lane, lane + 32...
template <int kHeadDim>
struct HeadShare {
  static constexpr int kCount = kHeadDim / kWarpSize;
  static_assert(kCount == 2 || kCount == 4);
  float values[kCount];

  __device__ static int Dim(int i) { return i * kWarpSize + Lane(); }

  __device__ HeadShare(const float* heads, const float* biases, int head) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = head * kHeadDim + Dim(i);
      values[i] = biases != nullptr ? heads[at] + biases[at] : heads[at];
    }
  }

  __device__ void Rotate(const double* frequencies, int position) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float2 turned = Rotation(frequencies[Dim(i)], position)(values[i], values[i + kCount / 2]);
      values[i] = turned.x;
      values[i + kCount / 2] = turned.y;
    }
  }

  __device__ float Peak() const {
    return WarpMaxMagnitude(values[0], values[1], values[kCount - 2], values[kCount - 1]);
  }
};

__device__ void Encode(float value, Bf16& to) { to = ToBf16(value); }
__device__ void Encode(float value, Fp8& to) { to = ToFp8(value); }

template <int kHeadDim, typename Element>
__device__ void CacheHead(const KvCache& cache, int64_t token, int head, const HeadShare<kHeadDim>& key,
                          const HeadShare<kHeadDim>& value) {
  // Earlier rows of a query tile weigh this value by zero, which only hides it if it is finite. Its key carries the
  // failure.
  const float value_peak = value.Peak();
  const bool finite = value_peak < 0x1p127F;

  const auto offset = static_cast<int>(token % kPageTokens);
  float key_scale = finite ? 1 : NAN;
  float value_scale = 1;
  if constexpr (std::is_same_v<Element, Fp8>) {
    key_scale *= Fp8Scale(key.Peak());
    value_scale = Fp8Scale(finite ? value_peak : 0);
    KvScales& scales = *cache.Scales(token / kPageTokens, head);
    if (Lane() == 0) scales.keys[offset] = ToBf16(key_scale);
    if (Lane() == 0) scales.values[offset] = ToBf16(value_scale);
  }
  Element* blocks = cache.Head<Element>(token / kPageTokens, head);
#pragma unroll
  for (int i = 0; i < HeadShare<kHeadDim>::kCount; ++i) {
    const int dim = key.Dim(i);
    Encode(key.values[i] * (1 / key_scale), blocks[KvCache::KeyIndex(offset, dim)]);
    Encode(finite ? value.values[i] * (1 / value_scale) : 0, blocks[cache.ValueIndex(offset, dim)]);
  }
}

template <int kHeadDim>
__global__ __launch_bounds__(kWarps* kWarpSize) void FinishGqaProjectionsKernel(const __grid_constant__ Params params) {
  using Share = HeadShare<kHeadDim>;
  const PrepareGqaOp& op = params.op;
  const int row = (blockIdx.x * kWarps + Warp()) / params.row_jobs;
  const int job = (blockIdx.x * kWarps + Warp()) % params.row_jobs;
  // The kernel before this one is a projection, which writes none of what is read before the wait.
  const int slot = row < op.rows.count ? __ldcg(op.rows.slot + row) : -1;
  const int position = slot >= 0 ? __ldcg(op.rows.position + row) : 0;
  const int64_t token = slot >= 0 && job >= params.query_jobs ? op.page_table.Locate(slot, position) : 0;
  AwaitPredecessor();
  if (slot < 0) return;

  const float* queries = params.projections + int64_t{row} * (params.query_heads + 2 * op.cache.heads) * kHeadDim;
  if (job < params.query_jobs) {
    Share query(queries, op.weights.q.bias, job);
    query.Rotate(op.frequencies, position);
    Bf16* to = op.queries + (int64_t{row} * params.query_heads + job) * kHeadDim;
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) to[Share::Dim(i)] = ToBf16(query.values[i]);
    return;
  }
  const int head = job - params.query_jobs;
  const float* keys = queries + params.query_heads * kHeadDim;
  Share key(keys, op.weights.k.bias, head);
  const Share value(keys + op.cache.heads * kHeadDim, op.weights.v.bias, head);
  key.Rotate(op.frequencies, position);
  if (op.cache.format == CacheFormat::kBf16) {
    CacheHead<kHeadDim, Bf16>(op.cache, token, head, key, value);
  } else {
    CacheHead<kHeadDim, Fp8>(op.cache, token, head, key, value);
  }
}

}  // namespace

void LaunchFinishGqaProjections(Stream& stream, const PrepareGqaOp& op, const float* projections) {
  const int query_heads = op.weights.q.matrix.shape.rows / op.cache.head_dim;
  const int query_jobs = op.queries != nullptr ? query_heads : 0;
  const int row_jobs = query_jobs + (op.writes_cache ? op.cache.heads : 0);
  stream.Launch(op.cache.head_dim == kBlockSide ? FinishGqaProjectionsKernel<kBlockSide>
                                                : FinishGqaProjectionsKernel<2 * kBlockSide>,
                {dim3(CeilDiv(op.rows.count * row_jobs, kWarps)), kWarps * kWarpSize},
                Params{op, projections, query_heads, query_jobs, row_jobs});
}

}  // namespace winnow::cuda
