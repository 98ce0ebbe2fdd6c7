// Kimi Delta Attention, and the pooling of indexer keys.
//
// A KDA block holds one head's state in registers, and takes a sequence's tokens a tile at a time. First each warp
// prepares one token's inputs, then all threads step through the tile, and then each warp finishes its token's output.

#include <algorithm>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/recurrent.h"
#include "device/mla_ops.h"

namespace winnow::cuda {
namespace {

// A thread holds 8 keys of 4 values. More keys would cost more reads of shared memory, and fewer more shuffles.
constexpr int kKeyLanes = 16;
constexpr int kThreadKeys = kKdaDim / kKeyLanes;
constexpr int kKdaThreads = kKeyLanes * kKdaDim / 4;
constexpr int kTileTokens = kKdaThreads / kWarpSize;
static_assert(kKdaDim == 4 * kWarpSize && kIndexDim == 4 * kWarpSize && kConvTaps == 4);

template <typename Function>
__device__ float4 Map(float4 x, Function f) {
  return {f(x.x), f(x.y), f(x.z), f(x.w)};
}

__device__ float4 MulAdd(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}
__device__ float WarpSquares(float4 x) { return WarpReduce(Sum(x * x), Add{}); }

struct KdaToken {
  float4 query[kWarpSize];
  float4 key[kWarpSize];
  float4 decay[kWarpSize];
  float4 value[kWarpSize];  // The output takes its place.
  float beta;
};

// A whole warp calls it, each lane for four channels.
__device__ void PrepareToken(const KdaOp& op, int row, int head, int position, KdaToken& token) {
  const Bf16* lines[kConvTaps];
#pragma unroll
  for (int tap = 0; tap < kConvTaps; ++tap) {
    const int earlier = position - (kConvTaps - 1) + tap;
    lines[tap] = earlier >= 0 ? op.recent.At(op.rows, row, earlier) : nullptr;
  }
  const int channel = head * kKdaDim + 4 * Lane();
  const auto load = [&](int part, int tap) {
    return lines[tap] != nullptr ? Load4(lines[tap] + op.Column(part, head) + 4 * Lane()) : float4{};
  };
  const auto convolve = [&](int part) {
    const float4 x[kConvTaps] = {load(part, 0), load(part, 1), load(part, 2), load(part, 3)};
    const auto* weights = reinterpret_cast<const float4*>(op.convolutions[part]) + channel;
    return float4{Silu(Sum(weights[0] * float4{x[0].x, x[1].x, x[2].x, x[3].x})),
                  Silu(Sum(weights[1] * float4{x[0].y, x[1].y, x[2].y, x[3].y})),
                  Silu(Sum(weights[2] * float4{x[0].z, x[1].z, x[2].z, x[3].z})),
                  Silu(Sum(weights[3] * float4{x[0].w, x[1].w, x[2].w, x[3].w}))};
  };
  const float4 query = convolve(KdaOp::kQuery);
  const float4 key = convolve(KdaOp::kKey);
  token.value[Lane()] = convolve(KdaOp::kValue);
  const float4 decay =
      (load(KdaOp::kDecay, kConvTaps - 1) + Load4(op.decay_bias + channel)) * __expf(op.log_rate[head]);
  token.decay[Lane()] = Map(decay, [&](float x) { return __expf(op.least_log_decay * Sigmoid(x)); });
  if (Lane() == 0) token.beta = Sigmoid(ToFloat(lines[kConvTaps - 1][op.Column(KdaOp::kBeta, head)]));
  token.query[Lane()] = query * rsqrtf((WarpSquares(query) + KdaOp::kLengthEpsilon) * kKdaDim);
  token.key[Lane()] = key * rsqrtf(WarpSquares(key) + KdaOp::kLengthEpsilon);
}

// The sum of component Lane() / 4 % 4 over the lanes that share four values. Lanes swap halves of their work, so that
// it takes 5 shuffles instead of 16.
__device__ float ReduceScatter(float4 x) {
  const bool upper = (Lane() & 8) != 0;
  const bool odd = (Lane() & 4) != 0;
  const float first = (upper ? x.z : x.x) + ShuffleXor(upper ? x.x : x.z, 8);
  const float second = (upper ? x.w : x.y) + ShuffleXor(upper ? x.y : x.w, 8);
  return WarpReduce<4>((odd ? second : first) + ShuffleXor(odd ? first : second, 4), Add{});
}

struct ThreadKeys {
  __device__ explicit ThreadKeys(const float4* all) {
    const float4 quads[] = {all[Lane() % kKeyLanes], all[kKeyLanes + Lane() % kKeyLanes]};
    static_assert(sizeof quads == sizeof at);
    memcpy(at, quads, sizeof at);
  }

  float at[kThreadKeys];
};

__device__ void DeltaRuleStep(KdaToken& token, float4 (&state)[kThreadKeys]) {
  float& value = reinterpret_cast<float*>(token.value)[threadIdx.x / 4];
  const float target = value;
  const ThreadKeys key(token.key), decay(token.decay), query(token.query);
  float4 sums = {};
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    state[i] = state[i] * decay.at[i];
    sums = Fma(state[i], key.at[i], sums);
  }
  const float own = (target - ReduceScatter(sums)) * token.beta;
  const auto from = [&](int component) {
    return __shfl_sync(kAllLanes, own, Lane() / kKeyLanes * kKeyLanes + 4 * component);
  };
  const float4 delta = {from(0), from(1), from(2), from(3)};
  sums = {};
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    state[i] = Fma(delta, key.at[i], state[i]);
    sums = Fma(state[i], query.at[i], sums);
  }
  const float result = ReduceScatter(sums);
  if (Lane() % 4 == 0) value = result;
}

// A whole warp calls it.
__device__ void WriteOutput(const KdaOp& op, int row, int head, float4 result) {
  const int64_t at = (int64_t{row} * op.heads + head) * kKdaDim + 4 * Lane();
  const float4 gates = Map(Load4(op.gates + at), [](float x) { return Sigmoid(x); });
  Store4(op.out + at,
         result * rsqrtf(WarpSquares(result) / kKdaDim + op.epsilon) * Load4(op.norm + 4 * Lane()) * gates);
}

__device__ void RunSequence(const KdaOp& op, int row, int head) {
  __shared__ KdaToken tile[kTileTokens];
  const KdaOp::Span span = op.SpanOf(row, head);
  const int index = op.rows.slot[row] * op.heads + head;
  float4* const stored =
      reinterpret_cast<float4*>(op.states) + int64_t{index} * kThreadKeys * kKdaThreads + threadIdx.x;
  float4 state[kThreadKeys];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) state[i] = span.first > 0 ? stored[i * kKdaThreads] : float4{};

  for (int first = span.first; first < span.end; first += kTileTokens) {
    const int own = first + Warp();
    if (own < span.end) PrepareToken(op, row, head, own, tile[Warp()]);
    __syncthreads();
    for (int position = first; position < min(first + kTileTokens, span.end); ++position) {
      if (position == span.commit && position > span.first) {
#pragma unroll
        for (int i = 0; i < kThreadKeys; ++i) stored[i * kKdaThreads] = state[i];
      }
      DeltaRuleStep(tile[position - first], state);
    }
    __syncthreads();
    if (own >= span.start && own < span.end) WriteOutput(op, row + own - span.start, head, tile[Warp()].value[Lane()]);
  }
  if (threadIdx.x == 0) op.committed[index] = span.commit;
}

// The grid is [heads, shares of the rows].
__global__ __launch_bounds__(kKdaThreads) void KdaKernel(const __grid_constant__ KdaOp op) {
  AwaitPredecessor();
  for (int row = blockIdx.y; row < op.rows.count; row += gridDim.y) {
    if (op.StartsSequence(row)) RunSequence(op, row, blockIdx.x);
  }
}

// A warp takes a row.
__global__ __launch_bounds__(kWarpSize) void PoolIndexKeysKernel(const __grid_constant__ PoolIndexKeysOp op) {
  AwaitPredecessor();
  const int row = blockIdx.x;
  if (!op.CompletesPool(row)) return;
  const int first = op.rows.position[row] + 1 - kIndexPool;
  const int channel = 4 * Lane();
  float4 keys[kIndexPool];
  float4 gates[kIndexPool];
  float4 peak = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll
  for (int i = 0; i < kIndexPool; ++i) {
    const Bf16* line = op.recent.At(op.rows, row, first + i) + channel;
    const float4 raw = Load4(line);
    const float mean = WarpReduce(Sum(raw), Add{}) / kIndexDim;
    const float4 centred = Map(raw, [&](float x) { return x - mean; });
    const float scale = rsqrtf(WarpSquares(centred) / kIndexDim + kIndexNormEpsilon);
    keys[i] = MulAdd(centred * scale, Load4(op.k_norm + channel), Load4(op.k_norm_bias + channel));
    gates[i] = Load4(line + kIndexDim) + Load4(op.position_bias + i * kIndexDim + channel);
    peak = {fmaxf(peak.x, gates[i].x), fmaxf(peak.y, gates[i].y), fmaxf(peak.z, gates[i].z), fmaxf(peak.w, gates[i].w)};
  }
  float4 pooled = {};
  float4 total = {};
#pragma unroll
  for (int i = 0; i < kIndexPool; ++i) {
    const float4 weights = Map(Fma(peak, -1, gates[i]), [](float x) { return __expf(x); });
    pooled = MulAdd(weights, keys[i], pooled);
    total = total + weights;
  }
  pooled = pooled * Map(total, [](float x) { return 1 / x; });

  const float scale = IndexScale(WarpMaxMagnitude(pooled.x, pooled.y, pooled.z, pooled.w));
  const int64_t token = op.page_table.Locate(op.rows.slot[row], first);
  IndexPage& page = op.cache[token / kPageTokens];
  for (int i = 0; i < kIndexPool; ++i) Store4(page.keys[token % kPageTokens + i] + channel, pooled * (1 / scale));
  if (Lane() < kIndexPool) page.scales[token % kPageTokens + Lane()] = scale;
}

constexpr int kKeepThreads = 256;

// The grid is [rows, shares of a row].
__global__ __launch_bounds__(kKeepThreads) void KeepRowsKernel(const __grid_constant__ KeepRowsOp op) {
  AwaitPredecessor();
  const int row = blockIdx.x;
  if (!op.Keeps(row)) return;
  const RecentRows& recent = op.recent;
  const auto* from = reinterpret_cast<const uint4*>(recent.pass + int64_t{row} * recent.width);
  auto* to = reinterpret_cast<uint4*>(recent.Kept(op.rows.slot[row], op.rows.position[row]));
  const int count = static_cast<int>(recent.width * sizeof(Bf16) / sizeof(uint4));
  for (int i = blockIdx.y * kKeepThreads + threadIdx.x; i < count; i += gridDim.y * kKeepThreads) to[i] = from[i];
}

}  // namespace

void LaunchKeepRows(Stream& stream, const KeepRowsOp& op) {
  const int parts = CeilDiv<int>(op.recent.width * sizeof(Bf16), kKeepThreads * sizeof(uint4));
  const int shares = op.rows.count <= kMaxExactRows ? parts : 1;  // Few of a large pass's rows are kept.
  stream.Launch(KeepRowsKernel, {dim3(op.rows.count, shares), kKeepThreads}, op);
}

void LaunchKda(Stream& stream, const KdaOp& op) {
  constexpr int kShares = 31;  // A prime, so that chains of any length are spread evenly.
  stream.Launch(KdaKernel, {dim3(op.heads, std::min(op.rows.count, kShares)), kKdaThreads}, op);
}

void LaunchPoolIndexKeys(Stream& stream, const PoolIndexKeysOp& op) {
  stream.Launch(PoolIndexKeysKernel, {dim3(op.rows.count), kWarpSize}, op);
}

}  // namespace winnow::cuda
