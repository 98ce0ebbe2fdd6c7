// Sparse attention over the latent cache. Keys are the tensor cores' A operand and heads the B operand, so a rank
// with 8 heads wastes nothing, and one gathered tile of keys serves both GEMMs.
//
// Each split of the selection gets a softmax of its own, and the splits are combined in order. With few rows every
// split has its own block and the next kernel combines them; with many, one block does all of a row's. The arithmetic
// is the same.

#include "device/cuda/kernels/common/attention_math.cuh"
#include "device/cuda/kernels/mla/key_tile_sm80.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;
constexpr int kQuarterSteps = kKeyDim / kKeyQuarters / 16;
constexpr int kWarpDims = kLatentDim / kAttentionWarps;
constexpr int kDimTiles = kWarpDims / 16;
static_assert(kAttentionWarps == kKeyQuarters * kTileKeys / 16 && kAttentionWarps == kMmaRows &&
              kTileKeys == kWarpSize);

// Sums stay in the order in which threads hold them. The four at a column are 16 latent dimensions apart, from this
// one.
__device__ int LatentDim(int column) { return column / kWarpDims * kWarpDims + column % kWarpDims / 4; }

template <int kCount>
__device__ void StoreAttended(const MlaParams& params, int64_t row_head, int column, const float (&values)[kCount]) {
  Bf16* to = params.attended + row_head * kLatentDim + LatentDim(column) + column % 4 * 16;
#pragma unroll
  for (int i = 0; i < kCount; ++i) to[16 * i] = {static_cast<uint16_t>(PackBf16(values[i], 0))};
}

__device__ int SplitKeys(const MlaOp& op) { return cuda::SplitKeys(op.heads); }

// One block's work on kHeadTiles * 8 heads of a row. In the softmax, a warp has one head of each head tile.
template <int kHeadTiles>
class AttentionBlock {
 public:
  static constexpr int kHeads = kHeadTiles * kMmaRows;
  using Sums = float[kDimTiles][kHeadTiles][4];

  __device__ AttentionBlock(const MlaParams& params, int row, int first_head)
      : op_(params.op),
        stages_(params.stages),
        keys_(reinterpret_cast<KeyTile*>(Opaque(reinterpret_cast<uint4*>(DynamicShared())))),
        shared_(*reinterpret_cast<AttentionShared<kHeads>*>(keys_ + stages_)),
        tokens_(reinterpret_cast<int32_t*>(&shared_ + 1)),
        row_(row),
        first_head_(first_head) {}

  __device__ AttentionShared<kHeads>& shared() { return shared_; }
  __device__ int tiles() const { return tiles_; }

  // Finds `count` keys of the selection in the cache. Returns how many of them, the first, are older than this pass.
  __device__ int Locate(int first, int count, bool prefetch) {
    const int slot = __ldcg(op_.rows.slot + row_);
    const int newest_old = __ldcg(op_.rows.position + row_) - op_.rows.count;
    int present = 0;
    int old = 0;
    for (int base = 0; base < count; base += kThreads) {
      const int i = base + threadIdx.x;
      const bool listed = i < count && first + i < op_.top_k;
      const int position = listed ? __ldcg(op_.selection + int64_t{row_} * op_.top_k + first + i) : -1;
      const int token = slot >= 0 && position >= 0 ? static_cast<int>(op_.page_table.Locate(slot, position)) : -1;
      if (i < count) tokens_[i] = token;
      if (prefetch && token >= 0 && i >= stages_ * kTileKeys) PrefetchKey(op_.cache, token);
      present += __syncthreads_count(token >= 0);
      old += __syncthreads_count(token >= 0 && position <= newest_old);
    }
    tiles_ = CeilDiv(present, int{kTileKeys});
    return old;
  }

  // These two fill the ring: first they copy, and then widen, those of its keys that lie from `begin` to `end`.
  __device__ void StartFetching(int begin, int end) {
    ForFirstTiles(begin, end, [&](int tile, bool wanted) {
      if (wanted) FetchKeys(op_.cache, tokens_[tile * kTileKeys + KeyPiece().key], keys_[tile]);
    });
    CommitCopies();
  }

  __device__ void FinishFetching(int begin, int end) {
    AwaitCopies<0>();
    ForFirstTiles(begin, end, [&](int tile, bool wanted) { WidenKeys(op_.cache, keys_[tile], wanted); });
  }

  __device__ void LoadQueries() {
    const int heads = op_.heads;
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

  // Attends to the split that starts at tile `begin`. Splits must be taken in order.
  __device__ void RunSplit(int begin, Sums& sums, float2 (&norms)[kHeadTiles]) {
#pragma unroll
    for (float2& norm : norms) norm = {-INFINITY, 0};
    for (int tile = begin; tile < min(begin + SplitKeys(op_) / kTileKeys, tiles_); ++tile) {
      if (tile >= stages_) {
        static_assert(kMaxKeyStages == 4);
        stages_ == 4 ? AwaitCopies<2>() : stages_ == 3 ? AwaitCopies<1>() : AwaitCopies<0>();
        WidenKeys(op_.cache, keys_[stage_]);
      }
      __syncthreads();
      if (tile > 0) FetchTile(tile + stages_ - 1, (stage_ == 0 ? stages_ : stage_) - 1);
      Score();
      __syncthreads();
      Softmax(tile, norms);
      __syncthreads();
      Accumulate(sums);
      stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
    }
#pragma unroll
    for (float2& norm : norms) norm.y = WarpReduce(norm.y, Add{});
  }

  // Calls visit(head within the block, column, values) with four of this thread's sums. See LatentDim for the column.
  template <typename Visit>
  __device__ static void ForEachQuad(const Sums& sums, Visit visit) {
    static_assert(kDimTiles == 4);
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(SumHead(h, i), Warp() * kWarpDims + i / 2 * 32 + Lane() / 4 * 4,
              float4{sums[0][h][i], sums[1][h][i], sums[2][h][i], sums[3][h][i]});
      }
    }
  }

  // Calls update(d, h, i, head within the block) for each sums[d][h][i].
  template <typename Update>
  __device__ static void ForEachSum(Update update) {
#pragma unroll
    for (int i = 0; i < kDimTiles * kHeadTiles * 4; ++i) {
      update(i / (4 * kHeadTiles), i / 4 % kHeadTiles, i % 4, SumHead(i / 4 % kHeadTiles, i % 4));
    }
  }

 private:
  __device__ static int SumHead(int head_tile, int i) { return head_tile * kMmaRows + Lane() % 4 * 2 + i % 2; }

  // Calls use(tile, whether this thread's key is in the range) for a whole warp, if any of its keys is.
  template <typename Use>
  __device__ void ForFirstTiles(int begin, int end, Use use) const {
#pragma unroll 1
    for (int tile = 0; tile < min(stages_, tiles_); ++tile) {
      const int key = tile * kTileKeys + threadIdx.x / kKeyThreads;
      const bool wanted = key >= begin && key < end;
      if (__ballot_sync(kAllLanes, wanted) != 0) use(tile, wanted);
    }
  }

  __device__ void FetchTile(int tile, int stage) {
    if (tile < tiles_) FetchKeys(op_.cache, tokens_[tile * kTileKeys + KeyPiece().key], keys_[stage]);
    CommitCopies();
  }

  __device__ static int QuarterStart() { return Warp() / 2 * (kKeyDim / kKeyQuarters); }

  // A warp multiplies 16 keys by every head, over a quarter of their length.
  __device__ void Score() {
    const int first_key = Warp() % 2 * 16;
    float dots[kHeadTiles][4] = {};
#pragma unroll
    for (int step = 0; step < kQuarterSteps; ++step) {
      const uint4 operand =
          LoadMatrices(StagedKey(keys_[stage_], first_key + Lane() % 16, QuarterStart() + step * 16 + Lane() / 16 * 8));
#pragma unroll
      for (int h = 0; h < kHeadTiles; ++h) Mma(dots[h], operand, queries_[h][step].x, queries_[h][step].y);
    }
#pragma unroll
    for (int i = 0; i < kHeadTiles * 4; ++i) {
      shared_.scores[Warp() / 2][SumHead(i / 4, i % 4)][first_key + Lane() / 4 + i % 4 / 2 * 8] = dots[i / 4][i % 4];
    }
  }

  // A lane has one key. Its norm.y counts only that lane's keys until the split ends. Peaks are whole numbers of bits,
  // so that scaling a sum from one to another is exact.
  __device__ void Softmax(int tile, float2 (&norms)[kHeadTiles]) {
    const bool present = tokens_[tile * kTileKeys + Lane()] >= 0;
    float dots[kHeadTiles] = {};
#pragma unroll
    for (int i = 0; i < kHeadTiles * kKeyQuarters; ++i) {
      dots[i % kHeadTiles] += shared_.scores[i / kHeadTiles][i % kHeadTiles * kMmaRows + Warp()][Lane()];
    }
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
      const int head = h * kMmaRows + Warp();
      const float score = present ? dots[h] * (op_.scale * static_cast<float>(M_LOG2E)) : -INFINITY;
      const float peak = fmaxf(norms[h].x, WarpMax(ceilf(score)));
      const float decay = Exp2(norms[h].x - peak);
      const Bf16 probability = {static_cast<uint16_t>(PackBf16(Exp2(score - peak), 0))};
      norms[h] = {peak, fmaf(norms[h].y, decay, ToFloat(probability))};
      shared_.probabilities[head][Lane()] = probability;
      if (Lane() == 0) shared_.decay[head] = decay;
    }
  }

  // A warp sums its own 64 latent dimensions for every head.
  __device__ void Accumulate(Sums& sums) {
    ForEachSum([&](int d, int h, int i, int head) { sums[d][h][i] *= shared_.decay[head]; });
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
            LoadMatricesTransposed(StagedKey(keys_[stage_], key, Warp() * kWarpDims + d * 16 + Lane() / 8 % 2 * 8));
#pragma unroll
        for (int h = 0; h < kHeadTiles; ++h) Mma(sums[d][h], operand, probabilities[h].x, probabilities[h].y);
      }
    }
  }

  const MlaOp& op_;
  int stages_;
  KeyTile* keys_;
  AttentionShared<kHeads>& shared_;
  int32_t* tokens_;
  int row_;
  int first_head_;
  int tiles_ = 0;
  int stage_ = 0;  // Of the tile that is next.
  uint2 queries_[kHeadTiles][kQuarterSteps];
};

// The grid is [head groups, splits, rows].
template <int kHeadTiles>
__global__ __launch_bounds__(kThreads,
                             kHeadTiles < 4 ? 2 : 1) void MlaSplitKernel(const __grid_constant__ MlaParams params) {
  using Block = AttentionBlock<kHeadTiles>;
  const int heads = params.op.heads;
  const int first_head = blockIdx.x * Block::kHeads;
  Block block(params, blockIdx.z, first_head);

  if (params.selection_is_fresh) AwaitPredecessor();
  const int split_keys = SplitKeys(params.op);
  const int old_keys = block.Locate(blockIdx.y * split_keys, split_keys, /*prefetch=*/blockIdx.x == 0);
  // First the keys that need no wait, and then the rest. One loop does both, so that its code is fetched only once.
  int begin = 0;
#pragma unroll 1
  for (bool waits = params.selection_is_fresh;; waits = true, begin = old_keys) {
    const int end = waits ? split_keys : old_keys;
    if (waits) AwaitPredecessor();
    block.StartFetching(begin, end);
    if (waits) block.LoadQueries();
    block.FinishFetching(begin, end);
    if (waits) break;
  }
  typename Block::Sums sums = {};
  float2 norms[kHeadTiles];
  block.RunSplit(0, sums, norms);

  const int first_split = (blockIdx.z * heads + first_head) * gridDim.y + blockIdx.y;
#pragma unroll
  for (int h = 0; h < kHeadTiles; ++h) {
    const int head = h * kMmaRows + Warp();
    if (Lane() == 0 && first_head + head < heads) params.split_norms[first_split + head * gridDim.y] = norms[h];
  }
  Block::ForEachQuad(sums, [&](int head, int column, float4 values) {
    float* to = params.split_sums + (first_split + head * gridDim.y) * kLatentDim + column;
    if (first_head + head < heads) *reinterpret_cast<float4*>(to) = values;
  });
}

// Neighbouring blocks take the head groups of one row, so that they meet its keys in L2.
template <int kHeadTiles>
__global__ __launch_bounds__(kThreads,
                             kHeadTiles == 1 ? 2 : 1) void MlaRowKernel(const __grid_constant__ MlaParams params) {
  using Block = AttentionBlock<kHeadTiles>;
  const int heads = params.op.heads;
  const int groups = CeilDiv(heads, int{Block::kHeads});
  const int row = blockIdx.x / groups;
  const int first_head = blockIdx.x % groups * Block::kHeads;
  Block block(params, row, first_head);
  auto& combiner = block.shared().combiner;

  AwaitPredecessor();
  block.Locate(0, RoundUp(params.op.top_k, int{kTileKeys}), /*prefetch=*/false);
  block.StartFetching(0, INT32_MAX);
  block.LoadQueries();
  block.FinishFetching(0, INT32_MAX);
  typename Block::Sums totals = {};
  SoftmaxCombiner combiners[kHeadTiles];
  for (int begin = 0; begin < block.tiles(); begin += SplitKeys(params.op) / kTileKeys) {
    typename Block::Sums sums = {};
    float2 norms[kHeadTiles];
    block.RunSplit(begin, sums, norms);
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
      const float2 factors = combiners[h].Add(norms[h]);
      if (Lane() != 0) continue;
      const int head = h * kMmaRows + Warp();
      combiner[0][head] = factors.x;
      combiner[1][head] = factors.y;
      combiner[2][head] = combiners[h].Inverse();
    }
    __syncthreads();
    Block::ForEachSum([&](int d, int h, int i, int head) {
      totals[d][h][i] = SoftmaxCombiner::Apply({combiner[0][head], combiner[1][head]}, totals[d][h][i], sums[d][h][i]);
    });
  }

#pragma unroll
  for (int h = 0; h < kHeadTiles; ++h) {
    const int head = first_head + h * kMmaRows + Warp();
    if (params.op.log_totals != nullptr && Lane() == 0 && head < heads) {
      params.op.log_totals[row * heads + head] = combiners[h].LogTotal();
    }
  }
  Block::ForEachQuad(totals, [&](int head, int column, float4 values) {
    if (first_head + head >= heads) return;
    values = values * (block.tiles() > 0 ? combiner[2][head] : 0);
    StoreAttended(params, int64_t{row} * heads + first_head + head, column, {values.x, values.y, values.z, values.w});
  });
}

constexpr int kCombineThreads = 128;

// The grid is [heads of all rows, parts of a head], and a thread has two columns. Taking up to kAtOnce splits to their
// common peak in one go gives the bits that SoftmaxCombiner gives one by one.
template <int kAtOnce>
__global__ __launch_bounds__(kCombineThreads) void CombineKernel(const __grid_constant__ MlaParams params) {
  const int splits = CeilDiv(params.op.top_k, SplitKeys(params.op));
  const int column = (blockIdx.y * kCombineThreads + threadIdx.x) * 2;
  const float2* norms = params.split_norms + blockIdx.x * splits + Lane();
  const auto* sums = reinterpret_cast<const float2*>(params.split_sums + blockIdx.x * splits * kLatentDim + column);
  ReleaseSuccessor();  // The value GEMM, which reads only weights until it has waited.
  AwaitPredecessor();

  SoftmaxCombiner combiner;
  float2 total = {};
#pragma unroll 1
  for (int first = 0; first < splits; first += kAtOnce, norms += kAtOnce, sums += kAtOnce * kLatentDim / 2) {
    const int count = min(splits - first, kAtOnce);
    const float2 norm = Lane() < count ? *norms : float2{-INFINITY, 0};
    float2 parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) parts[i] = i < count ? sums[i * kLatentDim / 2] : float2{};

    // These splits have no keys. Their peaks would not tell, since a split with a NaN among its scores has none either.
    if (__all_sync(kAllLanes, norm.y == 0)) break;
    const float peak = WarpMax(norm.x);
    const float decay = combiner.Add({peak, 0}).x;
    const float factor = Exp2(norm.x - combiner.peak);
    total = {total.x * decay, total.y * decay};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float its = __shfl_sync(kAllLanes, factor, i);
      total = {fmaf(parts[i].x, its, total.x), fmaf(parts[i].y, its, total.y)};
      combiner.total += __shfl_sync(kAllLanes, norm.y * factor, i);
    }
  }
  if (params.op.log_totals != nullptr && column == 0) params.op.log_totals[blockIdx.x] = combiner.LogTotal();
  StoreAttended(params, blockIdx.x, column, {total.x * combiner.Inverse(), total.y * combiner.Inverse()});
}

template <int kHeadTiles>
void Launch(Stream& stream, const MlaConfig& kernel, const MlaParams& params) {
  const int rows = params.op.rows.count;
  const int heads = params.op.heads;
  const int groups = CeilDiv(heads, kHeadTiles * kMmaRows);
  if (kernel.split) {
    const int splits = CeilDiv(params.op.top_k, cuda::SplitKeys(heads));
    stream.Launch(MlaSplitKernel<kHeadTiles>, {dim3(groups, splits, rows), kThreads, kernel.shared_bytes}, params);
    stream.Launch(splits <= 16 ? CombineKernel<16> : CombineKernel<32>,
                  {dim3(rows * heads, kLatentDim / (2 * kCombineThreads)), kCombineThreads}, params);
  } else {
    stream.Launch(MlaRowKernel<kHeadTiles>, {dim3(groups * rows), kThreads, kernel.shared_bytes}, params);
  }
}

}  // namespace

void LaunchMla(Stream& stream, const MlaConfig& kernel, const MlaParams& params) {
  const auto launch = kernel.head_tiles == 1 ? Launch<1> : kernel.head_tiles == 2 ? Launch<2> : Launch<4>;
  launch(stream, kernel, params);
}

}  // namespace winnow::cuda
