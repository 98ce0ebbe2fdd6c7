// Sparse attention over the latent cache. Keys are the tensor cores' wide operand and heads the narrow one, so a rank
// with 8 heads wastes nothing, and one gathered tile of keys serves both products.
//
// Each split of the selection gets a softmax of its own, and the splits are folded in order. With few rows every split
// has its own block and the next kernel folds them; with many, one block does all of a row's. The arithmetic is the
// same.

#include "device/cuda/kernels/attention.h"
#include "device/cuda/kernels/narrow_product.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;
constexpr int kSplitTiles = kSplitKeys / kTileKeys;
constexpr int kQuarterSteps = kKeyDim / kKeyQuarters / 16;
constexpr int kWarpDims = kLatentDim / kAttentionWarps;
constexpr int kDimTiles = kWarpDims / 16;
constexpr int kKeyLines = kKeyDim * sizeof(Bf16) / 128;
static_assert(kAttentionWarps == kKeyQuarters * kTileKeys / 16 && kAttentionWarps == kMmaRows &&
              kTileKeys == kWarpSize);

// The softmax of the splits so far.
struct Fold {
  float peak = -INFINITY;
  float total = 0;

  // Takes in a split, and returns the factors of the sums so far and of the split's.
  __device__ float2 Add(float2 norm) {
    const float new_peak = fmaxf(peak, norm.x);
    const float2 factors = {exp2f(peak - new_peak), exp2f(norm.x - new_peak)};
    peak = new_peak;
    total = Apply(factors, total, norm.y);
    return factors;
  }

  __device__ static float Apply(float2 factors, float so_far, float split) {
    return fmaf(so_far, factors.x, split * factors.y);
  }

  __device__ float Inverse() const { return total == 0 ? 0 : 1 / total; }
};

__device__ const Bf16* CachedKey(const AttendOp& op, int token) {
  return reinterpret_cast<const Bf16*>(op.cache) + int64_t{token} * kKeyDim;
}

// One block's work on kHeadTiles * 8 heads of a row. In the softmax, a warp has one head of each head tile.
template <int kHeadTiles>
class AttentionBlock {
 public:
  static constexpr int kHeads = kHeadTiles * kMmaRows;
  using Sums = float[kDimTiles][kHeadTiles][4];

  __device__ AttentionBlock(const AttendOp& op, int row, int first_head)
      : op_(op),
        shared_(*reinterpret_cast<AttentionShared<kHeads>*>(DynamicShared())),
        tokens_(reinterpret_cast<int32_t*>(&shared_ + 1)),
        row_(row),
        first_head_(first_head) {}

  __device__ AttentionShared<kHeads>& shared() { return shared_; }

  // Finds `count` keys of the selection in the cache, and returns how many tiles hold any.
  __device__ int Locate(int first, int count, bool prefetch) {
    const int slot = __ldcg(op_.rows.slot + row_);
    int present = 0;
    for (int base = 0; base < count; base += kThreads) {
      const int i = base + threadIdx.x;
      const bool listed = i < count && first + i < op_.top_k;
      const int position = listed ? __ldcg(op_.selection + int64_t{row_} * op_.top_k + first + i) : -1;
      const int token = slot >= 0 && position >= 0 ? static_cast<int>(op_.page_table.Locate(slot, position)) : -1;
      if (i < count) tokens_[i] = token;
      if (prefetch && token >= 0) {
#pragma unroll
        for (int line = 0; line < kKeyLines; ++line) PrefetchToL2(CachedKey(op_, token) + line * 64);
      }
      present += __syncthreads_count(token >= 0);
    }
    return CeilDiv(present, int{kTileKeys});
  }

  __device__ void FetchKeys(int tile) {
    const int key = threadIdx.x / 8;
    const int token = tokens_[tile * kTileKeys + key];
#pragma unroll
    for (int line = 0; line < kKeyLines; ++line) {
      const int col = line * 64 + threadIdx.x % 8 * 8;
      CopyAsync(StagedKey(tile, key, col), CachedKey(op_, max(token, 0)) + col, token >= 0);
    }
    CommitCopies();
  }

  __device__ void LoadQueries() {
    const int heads = op_.value_up.shape.count;
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
      const int head = min(first_head_ + h * kMmaRows + Lane() / 4, heads - 1);
      const auto* words =
          reinterpret_cast<const uint32_t*>(op_.queries + (int64_t{row_} * heads + head) * kKeyDim + QuarterStart());
#pragma unroll
      for (int step = 0; step < kQuarterSteps; ++step) {
        queries_[h][step] = {words[step * 8 + Lane() % 4], words[step * 8 + Lane() % 4 + 4]};
      }
    }
  }

  // Attends to the split that starts at tile `begin`, whose keys have been fetched, and fetches the next one's.
  __device__ void RunSplit(int begin, int tiles, Sums& sums, float2 (&norms)[kHeadTiles]) {
#pragma unroll
    for (float2& norm : norms) norm = {-INFINITY, 0};
    for (int tile = begin; tile < min(begin + kSplitTiles, tiles); ++tile) {
      AwaitCopies<0>();
      __syncthreads();
      if (tile + 1 < tiles) FetchKeys(tile + 1);
      Score(tile);
      __syncthreads();
      Softmax(tile, norms);
      __syncthreads();
      Accumulate(tile, sums);
    }
#pragma unroll
    for (float2& norm : norms) norm.y = WarpReduce(norm.y, Add{});
  }

  // Calls visit(sum, head within the block, latent dimension) for each of this thread's sums.
  template <typename Visit>
  __device__ static void ForEachSum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kDimTiles * kHeadTiles * 4; ++i) {
      const int head = i / 4 % kHeadTiles * kMmaRows + Lane() % 4 * 2 + i % 2;
      visit(i, head, Warp() * kWarpDims + i / (4 * kHeadTiles) * 16 + Lane() / 4 + i % 4 / 2 * 8);
    }
  }

 private:
  // Eight values of a key. Each key orders the eighths of a 128-byte line in its own way.
  __device__ Bf16* StagedKey(int tile, int key, int col) { return &shared_.keys[tile & 1][key][col ^ (key & 7) * 8]; }

  __device__ static int QuarterStart() { return Warp() / 2 * (kKeyDim / kKeyQuarters); }

  // A warp multiplies 16 keys by every head, over a quarter of their length.
  __device__ void Score(int tile) {
    const int first_key = Warp() % 2 * 16;
    float dots[kHeadTiles][4] = {};
#pragma unroll
    for (int step = 0; step < kQuarterSteps; ++step) {
      const uint4 operand =
          LoadMatrices(StagedKey(tile, first_key + Lane() % 16, QuarterStart() + step * 16 + Lane() / 16 * 8));
#pragma unroll
      for (int h = 0; h < kHeadTiles; ++h) Mma(dots[h], operand, queries_[h][step].x, queries_[h][step].y);
    }
#pragma unroll
    for (int i = 0; i < kHeadTiles * 4; ++i) {
      const int head = i / 4 * kMmaRows + Lane() % 4 * 2 + i % 2;
      shared_.scores[Warp() / 2][head][first_key + Lane() / 4 + i % 4 / 2 * 8] = dots[i / 4][i % 4];
    }
  }

  // A lane has one key. Its norm.y counts only that lane's keys until the split ends.
  __device__ void Softmax(int tile, float2 (&norms)[kHeadTiles]) {
    const bool present = tokens_[tile * kTileKeys + Lane()] >= 0;
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
      const int head = h * kMmaRows + Warp();
      float dot = 0;
#pragma unroll
      for (int quarter = 0; quarter < kKeyQuarters; ++quarter) dot += shared_.scores[quarter][head][Lane()];
      const float score = present ? dot * (op_.scale * static_cast<float>(M_LOG2E)) : -INFINITY;
      const float peak = fmaxf(norms[h].x, WarpReduce(score, Max{}));
      const float decay = exp2f(norms[h].x - peak);
      const Bf16 probability = {static_cast<uint16_t>(PackBf16(exp2f(score - peak), 0))};
      norms[h] = {peak, fmaf(norms[h].y, decay, ToFloat(probability))};
      shared_.probabilities[head][Lane()] = probability;
      if (Lane() == 0) shared_.decay[head] = decay;
    }
  }

  // A warp sums its own 64 latent dimensions for every head.
  __device__ void Accumulate(int tile, Sums& sums) {
    ForEachSum([&](int i, int head, int) { (&sums[0][0][0])[i] *= shared_.decay[head]; });
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      uint2 probabilities[kHeadTiles];
#pragma unroll
      for (int h = 0; h < kHeadTiles; ++h) {
        const auto* words = reinterpret_cast<const uint32_t*>(shared_.probabilities[h * kMmaRows + Lane() / 4]);
        probabilities[h] = {words[step * 8 + Lane() % 4], words[step * 8 + Lane() % 4 + 4]};
      }
      const int key = step * 16 + Lane() / 16 * 8 + Lane() % 8;
#pragma unroll
      for (int d = 0; d < kDimTiles; ++d) {
        const uint4 operand =
            LoadMatricesTransposed(StagedKey(tile, key, Warp() * kWarpDims + d * 16 + Lane() / 8 % 2 * 8));
#pragma unroll
        for (int h = 0; h < kHeadTiles; ++h) Mma(sums[d][h], operand, probabilities[h].x, probabilities[h].y);
      }
    }
  }

  const AttendOp& op_;
  AttentionShared<kHeads>& shared_;
  int32_t* tokens_;
  int row_;
  int first_head_;
  uint2 queries_[kHeadTiles][kQuarterSteps];
};

// The grid is [head groups, splits, rows].
template <int kHeadTiles>
__global__ __launch_bounds__(kThreads, kHeadTiles < 4 ? 2 : 1) void AttendToSplitKernel(
    const __grid_constant__ AttentionParams params) {
  using Block = AttentionBlock<kHeadTiles>;
  const int heads = params.op.value_up.shape.count;
  const int first_head = blockIdx.x * Block::kHeads;
  Block block(params.op, blockIdx.z, first_head);

  if (params.selection_is_fresh) AwaitPredecessor();
  const int tiles = block.Locate(blockIdx.y * kSplitKeys, kSplitKeys, /*prefetch=*/blockIdx.x == 0);
  AwaitPredecessor();
  if (tiles > 0) block.FetchKeys(0);
  block.LoadQueries();
  typename Block::Sums sums = {};
  float2 norms[kHeadTiles];
  block.RunSplit(0, tiles, sums, norms);

  const auto split_of = [&](int head) {
    return (int64_t{blockIdx.z} * heads + first_head + head) * gridDim.y + blockIdx.y;
  };
#pragma unroll
  for (int h = 0; h < kHeadTiles; ++h) {
    const int head = h * kMmaRows + Warp();
    if (Lane() == 0 && first_head + head < heads) params.split_norms[split_of(head)] = norms[h];
  }
  Block::ForEachSum([&](int i, int head, int dim) {
    if (first_head + head < heads) params.split_sums[split_of(head) * kLatentDim + dim] = (&sums[0][0][0])[i];
  });
}

// Neighbouring blocks take the head groups of one row, so that they meet its keys in L2.
template <int kHeadTiles>
__global__ __launch_bounds__(kThreads, kHeadTiles == 1
                                           ? 2
                                           : 1) void AttendToRowKernel(const __grid_constant__ AttentionParams params) {
  using Block = AttentionBlock<kHeadTiles>;
  const int heads = params.op.value_up.shape.count;
  const int groups = CeilDiv(heads, int{Block::kHeads});
  const int row = blockIdx.x / groups;
  const int first_head = blockIdx.x % groups * Block::kHeads;
  Block block(params.op, row, first_head);
  auto& fold = block.shared().fold;

  AwaitPredecessor();
  const int tiles = block.Locate(0, RoundUp(params.op.top_k, int{kSplitKeys}), /*prefetch=*/false);
  if (tiles > 0) block.FetchKeys(0);
  block.LoadQueries();
  typename Block::Sums totals = {};
  Fold folds[kHeadTiles];
  for (int begin = 0; begin < tiles; begin += kSplitTiles) {
    typename Block::Sums sums = {};
    float2 norms[kHeadTiles];
    block.RunSplit(begin, tiles, sums, norms);
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
      const float2 factors = folds[h].Add(norms[h]);
      if (Lane() != 0) continue;
      const int head = h * kMmaRows + Warp();
      fold[0][head] = factors.x;
      fold[1][head] = factors.y;
      fold[2][head] = folds[h].Inverse();
    }
    __syncthreads();
    Block::ForEachSum([&](int i, int head, int) {
      float& total = (&totals[0][0][0])[i];
      total = Fold::Apply({fold[0][head], fold[1][head]}, total, (&sums[0][0][0])[i]);
    });
  }

  Block::ForEachSum([&](int i, int head, int dim) {
    if (first_head + head >= heads) return;
    const float value = tiles > 0 ? (&totals[0][0][0])[i] * fold[2][head] : 0;
    params.attended[(int64_t{row} * heads + first_head + head) * kLatentDim + dim] = ToBf16(value);
  });
}

// Folds four dimensions of one head.
__device__ void FoldSplits(const AttentionParams& params, int64_t row_head, int dim) {
  struct Split {
    float2 norm;
    float4 sums;
  };
  const int splits = CeilDiv(params.op.top_k, int{kSplitKeys});
  const auto load = [&](int split) {
    const int64_t at = row_head * splits + split;
    return Split{params.split_norms[at], Load4(params.split_sums + at * kLatentDim + dim)};
  };
  Fold fold;
  float4 total = {};
  Sweep(0, splits, 1, load, [&](int, const Split& split) {
    if (split.norm.y == 0) return;  // It has no keys.
    const float2 factors = fold.Add(split.norm);
    total = {Fold::Apply(factors, total.x, split.sums.x), Fold::Apply(factors, total.y, split.sums.y),
             Fold::Apply(factors, total.z, split.sums.z), Fold::Apply(factors, total.w, split.sums.w)};
  });
  Store4(params.attended + row_head * kLatentDim + dim, total * fold.Inverse());
}

struct FoldParams {
  AttentionParams attention;
  ProductList value_up;
};

// Blocks that share a head each fold it, and write the same values.
__global__ __launch_bounds__(kNarrowWarps* kWarpSize,
                             2) void FoldAndProjectKernel(const __grid_constant__ FoldParams params) {
  RunNarrowBlock<1, 1>(params.value_up, blockIdx.x, [&](const ProductBlock& block) {
    constexpr int kRowThreads = kLatentDim / 4;
    const int end = min((block.group + 1) * kMmaRows, block.product.rows);
    for (int row = block.group * kMmaRows + threadIdx.x / kRowThreads; row < end; row += blockDim.x / kRowThreads) {
      FoldSplits(params.attention, int64_t{row} * block.product.batches + block.batch, threadIdx.x % kRowThreads * 4);
    }
    __syncthreads();
  });
}

template <int kHeadTiles>
void Launch(Queue& queue, const AttentionKernel& kernel, const AttentionParams& params) {
  const int rows = params.op.rows.count;
  const int groups = CeilDiv(params.op.value_up.shape.count, kHeadTiles * kMmaRows);
  if (kernel.split) {
    const dim3 blocks(groups, CeilDiv(params.op.top_k, kSplitKeys), rows);
    queue.Launch(AttendToSplitKernel<kHeadTiles>, {blocks, kThreads, kernel.shared_bytes}, params);
  } else {
    queue.Launch(AttendToRowKernel<kHeadTiles>, {dim3(groups * rows), kThreads, kernel.shared_bytes}, params);
  }
}

}  // namespace

void LaunchAttention(Queue& queue, const AttentionKernel& kernel, const AttentionParams& params) {
  const auto launch = kernel.head_tiles == 1 ? Launch<1> : kernel.head_tiles == 2 ? Launch<2> : Launch<4>;
  launch(queue, kernel, params);
}

void LaunchFoldAndProject(Queue& queue, const AttentionParams& params, const ProductList& value_up) {
  queue.Launch(FoldAndProjectKernel, {dim3(value_up.blocks), kNarrowWarps * kWarpSize, NarrowSharedBytes(1)},
               FoldParams{params, value_up});
}

}  // namespace winnow::cuda
