// The ring buffers of recent rows, and the pooling of indexer keys.

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/recurrent.h"
#include "device/mla_ops.h"

namespace winnow::cuda {
namespace {

static_assert(kIndexDim == 4 * kWarpSize);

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

void LaunchPoolIndexKeys(Stream& stream, const PoolIndexKeysOp& op) {
  stream.Launch(PoolIndexKeysKernel, {dim3(op.rows.count), kWarpSize}, op);
}

}  // namespace winnow::cuda
