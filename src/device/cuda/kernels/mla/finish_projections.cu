// The small steps between the projections and attention: norms, RoPE, FP8 and the cache writes. A warp does one job of
// one row, in blocks that ride along with the GEMM that absorbs the queries.

#include "device/cuda/kernels/common/attention_math.cuh"
#include "device/cuda/kernels/gemm/skinny.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

constexpr int kJobHeads = 8;  // Attention queries that one warp rotates.
static_assert(kRopeDim == 2 * kWarpSize && kIndexDim == 4 * kWarpSize);

struct Params {
  PrepareMlaOp op;
  Projections in;
  GemmList gemms;
  int query_jobs;
  int row_jobs;  // The latent, the indexer key, the query jobs, then one for each indexer query.
  int job_blocks;
};

// The pair of values that this lane rotates.
struct Turn : Rotation {
  int first;
  int second;

  __device__ Turn(const Rope& rope, int position)
      : Rotation(rope.frequencies[Lane()], position),
        first(rope.interleaved ? 2 * Lane() : Lane()),
        second(first + (rope.interleaved ? 1 : kRopeDim / 2)) {}

  __device__ void Store(Bf16* to, float u, float v) const {
    const float2 turned = (*this)(u, v);
    to[first] = ToBf16(turned.x);
    to[second] = ToBf16(turned.y);
  }

  // A lane's four values of an indexer vector: its pair, and two of the half that does not rotate.
  __device__ float4 LoadIndexVector(const float* from) const {
    return {from[first], from[second], from[kRopeDim + Lane()], from[kRopeDim + kWarpSize + Lane()]};
  }

  // Rotates and quantises such a vector, and returns its scale.
  __device__ float StoreIndexVector(Fp8* to, float4 values) const {
    const float2 turned = (*this)(values.x, values.y);
    const float scale = IndexScale(WarpMaxMagnitude(turned.x, turned.y, values.z, values.w));
    const float inverse = 1 / scale;
    to[first] = ToFp8(turned.x * inverse);
    to[second] = ToFp8(turned.y * inverse);
    to[kRopeDim + Lane()] = ToFp8(values.z * inverse);
    to[kRopeDim + kWarpSize + Lane()] = ToFp8(values.w * inverse);
    return scale;
  }
};

__device__ void CacheLatent(const Params& params, int row, int position, int64_t token) {
  constexpr int kSteps = kLatentDim / (4 * kWarpSize);
  const PrepareMlaOp& op = params.op;
  const Turn turn(op.rope, position);
  float4 weights[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) weights[i] = Load4(op.attention.kv_a_norm + (i * kWarpSize + Lane()) * 4);

  AwaitPredecessor();
  const float* from = params.in.latent + int64_t{row} * op.attention.kv_a.shape.rows;
  const float2 pair =
      op.attention.RopeDim() > 0 ? float2{from[kLatentDim + turn.first], from[kLatentDim + turn.second]} : float2{};
  float4 values[kSteps];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    values[i] = Load4(from + (i * kWarpSize + Lane()) * 4);
    squares += Sum(values[i] * values[i]);
  }
  const float scale = rsqrtf(WarpReduce(squares, Add{}) / kLatentDim + op.x.epsilon);

#pragma unroll
  for (int i = 0; i < kSteps; ++i) values[i] = values[i] * scale * weights[i];

  const LatentCache& cache = op.latent_cache;
  if (cache.format == CacheFormat::kBf16) {
    auto* to = reinterpret_cast<Bf16*>(cache.Key(token));
#pragma unroll
    for (int i = 0; i < kSteps; ++i) Store4(to + (i * kWarpSize + Lane()) * 4, values[i]);
    return turn.Store(to + kLatentDim, pair.x, pair.y);
  }
  static_assert(kKeyScaleDims == 4 * kWarpSize);
  Fp8Key& to = *reinterpret_cast<Fp8Key*>(cache.Key(token));
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const float key_scale = Fp8Scale(WarpMaxMagnitude(values[i].x, values[i].y, values[i].z, values[i].w));
    Store4(to.latent + (i * kWarpSize + Lane()) * 4, values[i] * (1 / key_scale));
    if (Lane() == 0) to.scales[i] = key_scale;
  }
  turn.Store(to.rope, pair.x, pair.y);
}

__device__ void CacheIndexKey(const Params& params, int row, int position, int64_t token) {
  const PrepareMlaOp& op = params.op;
  const Turn turn(op.index_rope, position);
  const float4 weights = turn.LoadIndexVector(op.indexer.k_norm);
  const float4 biases = turn.LoadIndexVector(op.indexer.k_norm_bias);

  AwaitPredecessor();
  float4 values = turn.LoadIndexVector(params.in.index_key + int64_t{row} * kIndexDim);
  const float mean = WarpReduce(Sum(values), Add{}) / kIndexDim;
  values = values + float4{-mean, -mean, -mean, -mean};
  const float scale = rsqrtf(WarpReduce(Sum(values * values), Add{}) / kIndexDim + kIndexNormEpsilon);

  IndexPage& page = op.index_cache[token / kPageTokens];
  const float key_scale = turn.StoreIndexVector(page.keys[token % kPageTokens], values * scale * weights + biases);
  if (Lane() == 0) page.scales[token % kPageTokens] = key_scale;
}

__device__ void RotateQueries(const Params& params, int row, int position, int first_head) {
  const PrepareMlaOp& op = params.op;
  const int heads = op.attention.heads;
  const int nope = op.attention.key_up.shape.cols;
  const Turn turn(op.rope, position);
  const auto load = [&](int head) {
    const Bf16* from = params.in.queries + (int64_t{row} * heads + head) * (nope + kRopeDim) + nope;
    return float2{ToFloat(from[turn.first]), ToFloat(from[turn.second])};
  };
  const auto store = [&](int head, float2 pair) {
    turn.Store(op.queries + (int64_t{row} * heads + head) * kKeyDim + kLatentDim, pair.x, pair.y);
  };
  const int end = min(first_head + kJobHeads, heads);
  AwaitPredecessor();
  if (op.attention.RopeDim() > 0) return Sweep(first_head, end, 1, load, store);
  for (int head = first_head; head < end; ++head) store(head, {});
}

__device__ void QuantizeIndexQuery(const Params& params, int row, int position, int head) {
  const IndexQueries& out = params.op.index_queries;
  const Turn turn(params.op.index_rope, position);
  const int64_t at = int64_t{row} * out.heads + head;
  AwaitPredecessor();
  const float weight = params.in.index_weights[at] * rsqrtf(static_cast<float>(out.heads * kIndexDim));
  const float4 values = turn.LoadIndexVector(params.in.index_queries + at * kIndexDim);
  const float scale = turn.StoreIndexVector(out.values + at * kIndexDim, values);
  if (Lane() == 0) out.weights[at] = weight * scale;
}

__global__ __launch_bounds__(kSkinnyWarps* kWarpSize,
                             3) void FinishMlaProjectionsKernel(const __grid_constant__ Params params) {
  ReleaseSuccessor();  // Attention or the indexer, which start with what earlier passes and layers left.
  if (blockIdx.x >= params.job_blocks)
    return RunSkinnyBlock<Dequantizers::kKeyUp>(params.gemms, blockIdx.x - params.job_blocks);

  const PrepareMlaOp& op = params.op;
  const int row = (blockIdx.x * kSkinnyWarps + Warp()) / params.row_jobs;
  const int job = (blockIdx.x * kSkinnyWarps + Warp()) % params.row_jobs;
  // The kernels that may still run are projections, so each job waits only when it comes to read those.
  const int slot = row < op.rows.count ? __ldcg(op.rows.slot + row) : -1;
  const int position = slot >= 0 ? __ldcg(op.rows.position + row) : 0;
  const bool has_key = (job == 0 && op.latent_cache.keys != nullptr) || (job == 1 && op.index_cache != nullptr);
  const bool caches = has_key && op.shard.Holds(position);
  const int64_t token = slot >= 0 && caches ? op.page_table.Locate(slot, op.shard.Count(position)) : 0;
  if (slot >= 0) {
    if (job >= 2 + params.query_jobs) return QuantizeIndexQuery(params, row, position, job - 2 - params.query_jobs);
    if (job >= 2) return RotateQueries(params, row, position, (job - 2) * kJobHeads);
    if (caches && job == 1) CacheIndexKey(params, row, position, token);
    if (caches && job == 0) CacheLatent(params, row, position, token);
  }
  AwaitPredecessor();
}

}  // namespace

void LaunchFinishProjections(Stream& stream, const PrepareMlaOp& op, const Projections& projections,
                             const GemmList& gemms) {
  const int query_jobs = op.queries != nullptr ? CeilDiv(op.attention.heads, kJobHeads) : 0;
  const int row_jobs = 2 + query_jobs + (op.index_queries.values != nullptr ? op.index_queries.heads : 0);
  const int job_blocks = CeilDiv(op.rows.count * row_jobs, kSkinnyWarps);
  const size_t shared_bytes = gemms.blocks > 0 ? SpreadSharedBytes(stream.gpu(), gemms.blocks, gemms.SharedBytes()) : 0;
  const Grid grid = {dim3(job_blocks + gemms.blocks), kSkinnyWarps * kWarpSize, shared_bytes};
  stream.Launch(FinishMlaProjectionsKernel, grid, Params{op, projections, gemms, query_jobs, row_jobs, job_blocks});
}

}  // namespace winnow::cuda
