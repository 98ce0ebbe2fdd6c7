// The lightning indexer's scores. A row's queries stay in registers as the tensor cores' B operand while each warp
// streams 16 keys at a time past them, so that the sum over heads ends within four lanes.

#include <algorithm>

#include "device/cuda/kernels/mla/mla.h"
#include "device/cuda/kernels/quant/convert.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpKeys = 16;
constexpr int kBlockKeys = kWarps * kWarpKeys;
constexpr int kSteps = kIndexDim / 16;
static_assert(kBlockKeys == kPageTokens);

// A lane's quarter of a query or a key. Word i feeds step i.
struct Quarter {
  uint32_t words[kSteps];

  __device__ static Quarter Load(const Fp8* vector) {
    const uint4 low = reinterpret_cast<const uint4*>(vector)[Lane() % 4];
    const uint4 high = reinterpret_cast<const uint4*>(vector)[Lane() % 4 + 4];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
};

struct Keys {
  Quarter upper;  // Key lane / 4.
  Quarter lower;  // The one 8 further on.
  float scale;    // Of the key whose score this lane stores.
};

__device__ int StoredKey() { return Lane() / 4 + Lane() % 2 * 8; }

__device__ Keys LoadKeys(const IndexPage& page) {
  const int offset = Warp() * kWarpKeys;
  return {Quarter::Load(page.keys[offset + Lane() / 4]), Quarter::Load(page.keys[offset + Lane() / 4 + 8]),
          page.scales[offset + StoredKey()]};
}

template <int kHeadTiles>
__global__ __launch_bounds__(kWarps* kWarpSize) void ScoreKeysKernel(const __grid_constant__ ScoreKeysOp op) {
  const int row = blockIdx.x;
  const int slot = __ldcg(op.rows.slot + row);
  const int length = __ldcg(op.rows.position + row) + 1;
  const int count = op.shard.Count(length);
  ReleaseSuccessor();  // Top-k, which reads only the rows until it has waited.
  AwaitPredecessor();
  if (slot < 0 || length <= op.top_k) return;
  const int share = RoundUp(CeilDiv(count, static_cast<int>(gridDim.y)), int{kBlockKeys});
  const int begin = blockIdx.y * share + Warp() * kWarpKeys;
  const int end = min(count, static_cast<int>(blockIdx.y + 1) * share);
  if (begin >= end) return;
  // A page is looked up a turn before it is loaded, since the answer waits behind all the keys that are on their way.
  const auto look_up = [&](int key) { return op.page_table.Page(slot, min(key, end - 1) / kPageTokens); };
  int next_page = look_up(begin + kBlockKeys);
  Keys next = LoadKeys(op.cache[look_up(begin)]);

  const int heads = op.queries.heads;
  uint2 queries[kHeadTiles][kSteps];
  float weights[kHeadTiles][2];
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    const int head = min(tile * kMmaRows + Lane() / 4, heads - 1);
    const Quarter query = Quarter::Load(op.queries.values + (int64_t{row} * heads + head) * kIndexDim);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) queries[tile][i] = {WidenFp8<0>(query.words[i]), WidenFp8<1>(query.words[i])};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int summed = tile * kMmaRows + Lane() % 4 * 2 + i;
      weights[tile][i] = summed < heads ? op.queries.weights[int64_t{row} * heads + summed] : 0;
    }
  }

  for (int first = begin; first < end; first += kBlockKeys) {
    const Keys keys = next;
    if (first + kBlockKeys < end) next = LoadKeys(op.cache[next_page]);
    next_page = look_up(first + 2 * kBlockKeys);

    float dots[kHeadTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const uint4 operand = {WidenFp8<0>(keys.upper.words[i]), WidenFp8<0>(keys.lower.words[i]),
                             WidenFp8<1>(keys.upper.words[i]), WidenFp8<1>(keys.lower.words[i])};
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) Mma(dots[tile], operand, queries[tile][i].x, queries[tile][i].y);
    }

    float sums[2] = {};  // Of the upper key and the lower.
#pragma unroll
    for (int i = 0; i < kHeadTiles * 4; ++i) {
      sums[i % 4 / 2] = fmaf(fmaxf(dots[i / 4][i % 4], 0), weights[i / 4][i % 2], sums[i % 4 / 2]);
    }
    const bool lower = Lane() % 2 == 1;
    float score = (lower ? sums[1] : sums[0]) + ShuffleXor(lower ? sums[0] : sums[1], 1);
    score += ShuffleXor(score, 2);
    const int key = first + StoredKey();
    if (Lane() % 4 < 2 && key < count) op.scores[int64_t{row} * op.stride + key] = score * keys.scale;
  }
}

}  // namespace

void LaunchScoreKeys(Stream& stream, const ScoreKeysOp& op) {
  if (op.stride * op.shard.ranks <= op.top_k || op.rows.count == 0) return;
  constexpr int kResidentBlocks = 3;
  const int shares = std::max(stream.gpu().multiprocessors * kResidentBlocks / op.rows.count, 1);
  const dim3 blocks(op.rows.count, std::min(shares, CeilDiv(op.stride, kBlockKeys)));
  static_assert(kMaxIndexHeads == 8 * kMmaRows);
  stream.Launch(op.queries.heads <= 4 * kMmaRows ? ScoreKeysKernel<4> : ScoreKeysKernel<8>,
                {blocks, kWarps * kWarpSize}, op);
}

}  // namespace winnow::cuda
