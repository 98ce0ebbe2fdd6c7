// The lightning indexer's scores for many rows, on Hopper's FP8 tensor cores. A block keeps the queries of a tile of
// rows in shared memory. Each warpgroup takes a page of keys at a time straight into registers, and multiplies it by
// all of them, so nothing in the loop waits for another warp.

#include <algorithm>

#include "device/cuda/kernels/common/ptx_sm90.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

constexpr int kWarpgroups = 2;
constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kGroupQueries = 128;  // In one GEMM.
constexpr int kGroups = 4;
constexpr int kQueries = kGroups * kGroupQueries;
static_assert(kPageTokens == 64 && kIndexDim == 128);

struct Shared {
  uint32_t queries[kQueries][8][4];  // See SharedOperand.
  float weights[kQueries];
};

#if WINNOW_HOPPER

constexpr int kLeastPages = 16;  // That repay loading the queries.

// A lane's quarters of keys lane / 4 and that + 8 of its warp's 16.
struct Keys {
  uint4 codes[2][2];
  float scales[2];

  __device__ static int Key(int lower) { return Warp() % kWarpgroupWarps * 16 + Lane() / 4 + lower * 8; }

  __device__ static Keys Load(const IndexPage& page) {
    const auto piece = [&](int lower, int i) {
      return reinterpret_cast<const uint4*>(page.keys[Key(lower)])[Lane() % 4 + 4 * i];
    };
    return {{{piece(0, 0), piece(0, 1)}, {piece(1, 0), piece(1, 1)}}, {page.scales[Key(0)], page.scales[Key(1)]}};
  }

  __device__ uint4 Operand(int step) const {
    const uint4 upper = codes[0][step / 2];
    const uint4 lower = codes[1][step / 2];
    return step % 2 == 0 ? uint4{upper.x, lower.x, upper.y, lower.y} : uint4{upper.z, lower.z, upper.w, lower.w};
  }
};

// Keys reach the tensor cores with each 4 x 4 words transposed, so queries are stored likewise.
template <int kHeads>
__device__ void LoadQueries(const ScoreKeysOp& op, int first_row, Shared& shared) {
  const auto source = [&](int query) {
    const int row = min(first_row + query / kHeads, op.rows.count - 1);
    return int64_t{row} * op.queries.heads + min(query % kHeads, op.queries.heads - 1);
  };
  Sweep(
      threadIdx.x, kQueries * 8, kThreads,
      [&](int i) { return reinterpret_cast<const uint4*>(op.queries.values + source(i / 8) * kIndexDim)[i % 8]; },
      [&](int i, uint4 piece) {
        const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
        for (int word = 0; word < 4; ++word) shared.queries[i / 8][(i & 4 | word) ^ i / 8 % 8][i % 4] = words[word];
      });
  for (int query = threadIdx.x; query < kQueries; query += kThreads) {
    shared.weights[query] = query % kHeads < op.queries.heads ? op.queries.weights[source(query)] : 0;
  }
  PublishOperands();
  __syncthreads();
}

// Sums the first `kCount` values between the lanes that differ by `mask`. Each is left with half of them.
template <int kCount>
__device__ void ShareOut(float* values, int mask) {
  const bool second = (Lane() & mask) != 0;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float kept = second ? values[i + kCount / 2] : values[i];
    values[i] = kept + ShuffleXor(second ? values[i] : values[i + kCount / 2], mask);
  }
}

// `count` is that of the keys of the tile's row `lane`, or 0 if it is not in this sequence.
template <int kHeads>
__device__ void ScorePage(const ScoreKeysOp& op, const Shared& shared, int first_row, int count, int page,
                          const Keys& keys) {
  constexpr int kRows = kGroupQueries / kHeads;
  const uint32_t wanted = __ballot_sync(kAllLanes, count > page * kPageTokens);
  const uint4 operands[4] = {keys.Operand(0), keys.Operand(1), keys.Operand(2), keys.Operand(3)};
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    if ((wanted >> group * kRows) % (1 << kRows) == 0) continue;
    const SharedOperand queries(shared.queries[group * kGroupQueries]);
    float dots[64];
    FenceWgmma();
#pragma unroll
    for (int step = 0; step < 4; ++step) WarpgroupMmaFp8(dots, operands[step], queries + step * 32, step > 0);
    CommitWgmma();
    WaitWgmma(dots);

    float sums[2 * kRows] = {};  // By row, and then for the upper key and the lower.
    const auto* weights = reinterpret_cast<const float2*>(shared.weights + group * kGroupQueries) + Lane() % 4;
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      float& sum = sums[i / 4 * 8 / kHeads * 2 + i / 2 % 2];
      const float2 weight = weights[i / 4 * 4];
      sum = fmaf(fmaxf(dots[i + 1], 0), weight.y, fmaf(fmaxf(dots[i], 0), weight.x, sum));
    }
    ShareOut<2 * kRows>(sums, 2);
    ShareOut<kRows>(sums, 1);
    const int row = group * kRows + Lane() % 4 * kRows / 4;
    const int row_count = __shfl_sync(kAllLanes, count, row);
    float* scores = op.scores + int64_t{first_row + row} * op.stride;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int lower = (Lane() % 4 * kRows / 2 + i) % 2;
      const int key = page * kPageTokens + Keys::Key(lower);
      if (key < row_count) scores[key] = sums[i] * (lower ? keys.scales[1] : keys.scales[0]);
    }
  }
}

#endif

// The grid is [tiles of rows, shares of their pages]. The last rows of a prefill have the most, and go first.
template <int kHeads>
__global__ __launch_bounds__(kThreads, 2) void ScoreTilesKernel(const __grid_constant__ ScoreKeysOp op) {
#if WINNOW_HOPPER
  constexpr int kTileRows = kQueries / kHeads;
  Shared& shared = SwizzledShared<Shared>();
  AwaitPredecessor();
  const int first_row = (gridDim.x - 1 - blockIdx.x) * kTileRows;
  const bool has_row = Lane() < kTileRows && first_row + Lane() < op.rows.count;
  const int lane_slot = has_row ? op.rows.slot[first_row + Lane()] : -1;
  const int lane_length = has_row ? op.rows.position[first_row + Lane()] + 1 : 0;
  const int lane_count = op.shard.Count(lane_length);
  const bool scored = lane_slot >= 0 && lane_length > op.top_k;

  // The pages of the tile's sequences are shared out as one row of them. Each sequence's first lane counts its own.
  const uint32_t alike = __match_any_sync(kAllLanes, scored ? lane_slot : -1);
  const int most = __reduce_max_sync(alike, scored ? lane_count : 0);
  const int lane_pages = Lane() == __ffs(alike) - 1 ? CeilDiv(most, int{kPageTokens}) : 0;
  const int pages = __reduce_add_sync(kAllLanes, lane_pages);
  if (pages == 0) return;
  const int share = CeilDiv(pages, min(CeilDiv(pages, int{kLeastPages}), static_cast<int>(gridDim.y)));

  bool has_queries = false;
  int skipped = blockIdx.y * share;
  for (uint32_t left = __ballot_sync(kAllLanes, lane_pages > 0); left != 0; left &= left - 1) {
    const int slot = __shfl_sync(kAllLanes, lane_slot, __ffs(left) - 1);
    const int its_pages = __shfl_sync(kAllLanes, lane_pages, __ffs(left) - 1);
    const int count = scored && lane_slot == slot ? lane_count : 0;
    const int begin = max(skipped, 0);
    const int end = min(skipped + share, its_pages);
    skipped -= its_pages;
    if (begin >= end) continue;

    // A page is looked up a turn before it is loaded, as in score_sm80.cu.
    const auto look_up = [&](int page) { return op.page_table.Page(slot, min(page, end - 1)); };
    int page = begin + UniformWarp() / kWarpgroupWarps;
    int next_page = look_up(page + kWarpgroups);
    Keys next = Keys::Load(op.cache[look_up(page)]);
    if (!has_queries) LoadQueries<kHeads>(op, first_row, shared);
    has_queries = true;
    for (; page < end; page += kWarpgroups) {
      const Keys keys = next;
      next = Keys::Load(op.cache[next_page]);
      next_page = look_up(page + 2 * kWarpgroups);
      ScorePage<kHeads>(op, shared, first_row, count, page, keys);
    }
  }
#endif
}

}  // namespace

void LaunchScoreTiles(Stream& stream, const ScoreKeysOp& op) {
  if (op.stride * op.shard.ranks <= op.top_k || op.rows.count == 0) return;
  constexpr int kBlocksPerMultiprocessor = 16;  // Rows differ in length, so the blocks must be short.
  const int heads = op.queries.heads <= kMaxIndexHeads / 2 ? kMaxIndexHeads / 2 : kMaxIndexHeads;
  const int tiles = CeilDiv(op.rows.count, kQueries / heads);
  const int shares = std::max(stream.gpu().multiprocessors * kBlocksPerMultiprocessor / tiles, 1);
  stream.Launch(heads < kMaxIndexHeads ? ScoreTilesKernel<kMaxIndexHeads / 2> : ScoreTilesKernel<kMaxIndexHeads>,
                {dim3(tiles, shares), kThreads, sizeof(Shared)}, op);
}

}  // namespace winnow::cuda
