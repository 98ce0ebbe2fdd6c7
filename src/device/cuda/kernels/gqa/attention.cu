// Grouped-query attention over the paged cache. Queries are the tensor cores' A operand: a block takes up to 64 of
// them, which are the heads of one group in the rows of one query tile, and each page that it fetches serves them all.
//
// A sequence's pages are dealt out to kPageSplits splits in turn, so the splits are equally long at any context and
// their number is fixed. Each gets a softmax of its own, and they are combined in order. With few rows, blocks share
// out the splits and the next kernel combines them; with many, one block does all of a query tile's. The arithmetic is
// the same.

#include <type_traits>

#include "device/cuda/kernels/common/attention_math.cuh"
#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/gqa/gqa.h"
#include "device/cuda/kernels/quant/convert.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr int kThreads = kBlockQueries / kWarpQueries * kWarpSize;
constexpr int kSteps = kBlockSide / 16;  // MMAs down a block of the cache,
constexpr int kOctets = kBlockSide / 8;  // and across it.

// A warp's queries by a block's side, as Mma's operands and as its sums. A lane has queries lane / 4 and that + 8.
using Operands = uint4[kSteps];
using Sums = float[kOctets][4];

// Eight values in shared memory. Each line orders the eighths of its 128 bytes in its own way, against bank conflicts.
__device__ Bf16* Staged(Bf16* lines, int line, int col) { return lines + line * kBlockSide + (col ^ (line & 7) * 8); }

__device__ void MultiplyBlock(const Operands& operands, Bf16* block, Sums& sums) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const uint4 b = LoadMatricesTransposed(Staged(block, step * 16 + Lane() % 16, (octet + Lane() / 16) * 8));
      Mma(sums[octet], operands[step], b.x, b.y);
      Mma(sums[octet + 1], operands[step], b.z, b.w);
    }
  }
}

// Brings one head of a page at a time into shared memory, as BF16. The next travels while this one is used.
template <int kSides, typename Element>
class PageStream {
 public:
  // Values past the first `tokens` become zeros: they may be anything, and are weighed by zero.
  __device__ void Fetch(const Element* head, int tokens) {
    const Element* from = head + Line() * kBlockSide + Col();
    auto* to = reinterpret_cast<Element*>(kWidens ? Page(1) : Staged(Page(stage_), Line(), Col()));
    if (kWidens) to += Line() * kBlockSide + Col();
#pragma unroll
    for (int line = 0; line < kLines; line += kLineStep) {
      const bool present = line < kLines / 2 || line % kBlockSide + Line() < tokens;
      CopyAsync(to + line * kBlockSide, from + line * kBlockSide, present);
    }
    if constexpr (kWidens) {
      const auto* scales = reinterpret_cast<const uint4*>(head + kLines * kBlockSide);
      if (threadIdx.x < sizeof(KvScales) / sizeof(uint4)) {
        CopyAsync(reinterpret_cast<uint4*>(&Scales()) + threadIdx.x, scales + threadIdx.x);
      }
      tokens_ = tokens;
    }
    CommitCopies();
  }

  // Waits for the page that was fetched last, and for the whole block to finish with the one before.
  __device__ Bf16* Await() {
    AwaitCopies<0>();
    __syncthreads();
    if constexpr (kWidens) {
      const Fp8* from = reinterpret_cast<const Fp8*>(Page(1)) + Line() * kBlockSide + Col();
      Bf16* const to[2] = {Staged(Page(0), Line(), Col()), Staged(Page(0), Line(), Col() + 8)};
      const float4 some = UnpackBf16(reinterpret_cast<const uint2*>(&Scales())[Lane()]);  // The warp has them all.
      WithFp8Widener(fmaxf(fmaxf(some.x, some.y), fmaxf(some.z, some.w)), [&](auto widen) {
        const auto widen_line = [&](int line, auto first_factors, auto second_factors) {
          const int at = line * kBlockSide;
          const uint4 codes = *reinterpret_cast<const uint4*>(from + at);
          *reinterpret_cast<uint4*>(to[0] + at) = widen(codes.x, codes.y, first_factors);
          *reinterpret_cast<uint4*>(to[1] + at) = widen(codes.z, codes.w, second_factors);
        };
        // In a block of keys each column is a token, and in a block of values each line.
        const auto* key_scales = reinterpret_cast<const uint4*>(Scales().keys + Col());
        const uint4 key_factors[2] = {widen.Factors(key_scales[0]), widen.Factors(key_scales[1])};
#pragma unroll
        for (int line = 0; line < kLines / 2; line += kLineStep) widen_line(line, key_factors[0], key_factors[1]);
#pragma unroll
        for (int first = 0; first < kBlockSide; first += kLineStep) {
          const int token = first + Line();
          const uint32_t factors = token < tokens_ ? widen.Factors(Twice(Scales().values[token].bits)) : 0;
#pragma unroll
          for (int line = kLines / 2 + first; line < kLines; line += kBlockSide) widen_line(line, factors, factors);
        }
      });
      __syncthreads();
      return Page(0);
    } else {
      stage_ ^= 1;
      return Page(stage_ ^ 1);
    }
  }

 private:
  static constexpr bool kWidens = std::is_same_v<Element, Fp8>;
  static constexpr int kLines = 2 * kSides * kBlockSide;
  static constexpr int kLineThreads = kBlockSide * sizeof(Element) / 16;
  static constexpr int kLineStep = kThreads / kLineThreads;
  static_assert(kLineStep % 8 == 0);  // So all of a thread's lines have one order.

  // A thread copies 16 bytes from this column of this line, and of every kLineStep-th after it.
  __device__ static int Line() { return static_cast<int>(threadIdx.x / kLineThreads); }
  __device__ static int Col() { return static_cast<int>(threadIdx.x % kLineThreads) * (kBlockSide / kLineThreads); }

  // FP8 codes and their scales land in page 1, and are widened into page 0.
  __device__ static Bf16* Page(int stage) {
    return reinterpret_cast<Bf16*>(DynamicShared()) + stage * kLines * kBlockSide;
  }

  __device__ static KvScales& Scales() {
    return *reinterpret_cast<KvScales*>(reinterpret_cast<Fp8*>(Page(1)) + kLines * kBlockSide);
  }

  int stage_ = 0;   // Where the next BF16 page lands.
  int tokens_ = 0;  // Of the FP8 page that was fetched last.
};

// One split's result for a lane's two queries.
template <int kSides>
struct Split {
  Sums sums[kSides] = {};
  float2 norms[2] = {{-INFINITY, 0}, {-INFINITY, 0}};  // The largest score, in bits, and the sum of probabilities.
};

// Calls visit(which of the lane's queries, dimension, side, octet) for each pair of sums that a lane holds.
template <int kSides, typename Visit>
__device__ void ForEachPair(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * kSides * kOctets; ++i) {
    visit(i % 2, i / 2 * 8 + Lane() % 4 * 2, i / 2 / kOctets, i / 2 % kOctets);
  }
}

// One block's work on a query tile. `part` counts the cache's heads, and within each its group's runs of kBlockQueries.
template <int kSides, typename Element>
class TileAttention {
 public:
  static constexpr int kHeadDim = kSides * kBlockSide;

  __device__ TileAttention(const GqaParams& params, QueryTile query_tile, int part)
      : op_(params.op), head_(part / params.kernel.group_parts) {
    const int position = op_.rows.position[query_tile.first_row];
    page_ids_ = op_.page_table.pages + int64_t{op_.rows.slot[query_tile.first_row]} * op_.page_table.stride;
    pages_ = position / kPageTokens + 1;
    last_tokens_ = position % kPageTokens + query_tile.rows;

    const int group = op_.GroupSize();
    const int first = part % params.kernel.group_parts * kBlockQueries + UniformWarp() * kWarpQueries;
    active_ = first < query_tile.rows * group;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int query = first + q * 8 + Lane() / 4;
      const int row = query / group;
      lines_[q] = row < query_tile.rows ? (query_tile.first_row + row) * op_.heads + head_ * group + query % group : -1;
      visible_[q] = position % kPageTokens + row + 1;
    }
  }

  // Query q's index in [rows, heads], or -1 if the lane has no such query.
  __device__ int line(int q) const { return lines_[q]; }

  // Calls finish(index, split) for splits `first`, `first + step`... of those that have pages, in warps with queries.
  template <typename Finish>
  __device__ void Run(int first, int step, Finish finish) {
    const int splits = min(pages_, int{kPageSplits});
    if (first >= splits) return;
    Fetch(first);
    LoadQueries();
    for (int index = first; index < splits; index += step) {
      Split<kSides> split;
      for (int page = index; page < pages_; page += kPageSplits) {
        Bf16* blocks = stream_.Await();
        if (page + kPageSplits < pages_ || index + step < splits) {
          Fetch(page + kPageSplits < pages_ ? page + kPageSplits : index + step);
        }
        if (active_) Attend(blocks, page == pages_ - 1, split);
      }
      if (!active_) continue;
#pragma unroll
      for (float2& norm : split.norms) norm.y = QuadReduce(norm.y, Add{});
      finish(index, split);
    }
  }

 private:
  // Over the four lanes that share a query.
  template <typename Combine>
  __device__ static float QuadReduce(float value, Combine combine) {
    value = combine(value, ShuffleXor(value, 1));
    return combine(value, ShuffleXor(value, 2));
  }

  __device__ void Fetch(int page) {
    stream_.Fetch(op_.cache.Head<Element>(page_ids_[page], head_), page == pages_ - 1 ? last_tokens_ : kPageTokens);
  }

  __device__ void LoadQueries() {
    const auto pair = [&](int q, int dim) {
      const Bf16* from = op_.queries + int64_t{lines_[q]} * kHeadDim + dim + Lane() % 4 * 2;
      return lines_[q] >= 0 ? *reinterpret_cast<const uint32_t*>(from) : 0U;
    };
#pragma unroll
    for (int i = 0; i < kSides * kSteps; ++i) {
      queries_[i / kSteps][i % kSteps] = {pair(0, i * 16), pair(1, i * 16), pair(0, i * 16 + 8), pair(1, i * 16 + 8)};
    }
  }

  // A norm's sum counts only this lane's keys until the split ends.
  __device__ void Attend(Bf16* blocks, bool is_last, Split<kSides>& split) const {
    Sums scores = {};
#pragma unroll
    for (int side = 0; side < kSides; ++side) MultiplyBlock(queries_[side], blocks + side * kBlockValues, scores);

    const float scale = op_.scale * static_cast<float>(M_LOG2E);
    uint32_t pairs[2][kOctets];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int visible = (is_last ? visible_[q] : kPageTokens) - Lane() % 4 * 2;
      float2& norm = split.norms[q];
      float peak = norm.x;
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        float& score = scores[i / 2][2 * q + i % 2];
        score = i / 2 * 8 + i % 2 < visible ? score * scale : -INFINITY;
        peak = fmaxf(peak, score);
      }
      peak = QuadReduce(peak, Max{});
      const float decay = Exp2(norm.x - peak);
      norm = {peak, norm.y * decay};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float2 weights = {Exp2(scores[octet][2 * q] - peak), Exp2(scores[octet][2 * q + 1] - peak)};
        norm.y += weights.x + weights.y;
        pairs[q][octet] = PackBf16(weights.x, weights.y);
      }
#pragma unroll
      for (int i = 0; i < 2 * kSides * kOctets; ++i)
        split.sums[i / 2 / kOctets][i / 2 % kOctets][2 * q + i % 2] *= decay;
    }

    Operands weights;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      weights[step] = {pairs[0][2 * step], pairs[1][2 * step], pairs[0][2 * step + 1], pairs[1][2 * step + 1]};
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      MultiplyBlock(weights, blocks + (kSides + side) * kBlockValues, split.sums[side]);
    }
  }

  const GqaOp& op_;
  int head_;  // Of the cache.
  const int32_t* page_ids_;
  int pages_;
  int last_tokens_;  // Those of the last page that the query tile's last row sees.
  bool active_;      // This warp has queries.
  int lines_[2];
  int visible_[2];  // The tokens of the last page that each query sees.
  Operands queries_[kSides];
  PageStream<kSides, Element> stream_;
};

// The grid is [blocks that share a query tile's splits, parts, rows]. Those of a row that starts no query tile have
// nothing to do.
template <int kSides, typename Element>
__global__ __launch_bounds__(kThreads, 2) void AttendToSplitsKernel(const __grid_constant__ GqaParams params) {
  AwaitPredecessor();
  const int row = blockIdx.z;
  const QueryTile query_tile = {row, QueryTileRows(params.op.rows, row, params.kernel.query_tile_rows)};
  if (query_tile.rows == 0) return;

  TileAttention<kSides, Element> attention(params, query_tile, blockIdx.y);
  attention.Run(blockIdx.x, gridDim.x, [&](int index, const Split<kSides>& split) {
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      if (attention.line(q) < 0 || Lane() % 4 != 0) continue;
      params.split_norms[attention.line(q) * kPageSplits + index] = split.norms[q];
    }
    ForEachPair<kSides>([&](int q, int dim, int side, int octet) {
      if (attention.line(q) < 0) return;
      float* to = params.split_sums + (attention.line(q) * kPageSplits + index) * kSides * kBlockSide + dim;
      *reinterpret_cast<float2*>(to) = {split.sums[side][octet][2 * q], split.sums[side][octet][2 * q + 1]};
    });
  });
}

// A thread combines four dimensions of one head.
__global__ __launch_bounds__(kThreads) void CombineSplitsKernel(const __grid_constant__ GqaParams params) {
  struct Part {
    float2 norm;
    float4 sums;
  };
  AwaitPredecessor();
  const GqaOp& op = params.op;
  const int head_dim = op.cache.head_dim;
  const int at = static_cast<int>(blockIdx.x * kThreads + threadIdx.x) * 4;
  const int line = at / head_dim;
  const int row = line / op.heads;
  if (row >= op.rows.count || op.rows.slot[row] < 0) return;

  const auto load = [&](int index) {
    const int split = line * kPageSplits + index;
    return Part{params.split_norms[split], Load4(params.split_sums + split * head_dim + at % head_dim)};
  };
  SoftmaxCombiner combiner;
  float4 totals = {};
  Sweep(0, min(op.rows.position[row] / kPageTokens + 1, int{kPageSplits}), 1, load,
        [&](int /*index*/, const Part& part) {
          totals = SoftmaxCombiner::Apply(combiner.Add(part.norm), totals, part.sums);
        });
  Store4(op.out + at, totals * combiner.Inverse());
}

constexpr int kListThreads = 1024;

// One block. Only the device knows which rows belong together.
__global__ __launch_bounds__(kListThreads) void ListQueryTilesKernel(const __grid_constant__ GqaParams params) {
  AwaitPredecessor();
  const Rows& rows = params.op.rows;
  int listed = 0;
  for (int base = 0; base < rows.count; base += kListThreads) {
    const int row = base + static_cast<int>(threadIdx.x);
    const int count = row < rows.count ? QueryTileRows(rows, row, params.kernel.query_tile_rows) : 0;
    const PrefixSum starts = BlockPrefixSum(count > 0 ? 1 : 0);
    if (count > 0) params.query_tiles[listed + starts.before] = {row, count};
    listed += starts.total;
  }
  if (threadIdx.x == 0) *params.counters = {listed, 0};
}

// Blocks claim a part of a query tile at a time. A prompt's last query tiles are its longest, so they go first.
template <int kSides, typename Element>
__global__ __launch_bounds__(kThreads, 2) void GqaPrefillKernel(const __grid_constant__ GqaParams params) {
  __shared__ int claimed;
  AwaitPredecessor();
  const GqaOp& op = params.op;
  const int parts = op.cache.heads * params.kernel.group_parts;
  const int query_tiles = params.counters->query_tiles;
  for (;;) {
    __syncthreads();  // The last job may still be reading shared memory.
    if (threadIdx.x == 0) claimed = atomicAdd(&params.counters->claimed_jobs, 1);
    __syncthreads();
    const int job = claimed;
    if (job >= query_tiles * parts) return;

    // Neighbouring jobs read the same head of the cache, and meet it in L2.
    TileAttention<kSides, Element> attention(params, params.query_tiles[query_tiles - 1 - job % query_tiles],
                                             job / query_tiles);
    SoftmaxCombiner combiners[2];
    Sums totals[kSides] = {};
    attention.Run(0, 1, [&](int /*index*/, const Split<kSides>& split) {
      const float2 factors[2] = {combiners[0].Add(split.norms[0]), combiners[1].Add(split.norms[1])};
      ForEachPair<kSides>([&](int q, int /*dim*/, int side, int octet) {
#pragma unroll
        for (int i = 2 * q; i < 2 * q + 2; ++i) {
          totals[side][octet][i] =
              SoftmaxCombiner::Apply(factors[q], totals[side][octet][i], split.sums[side][octet][i]);
        }
      });
    });

    const float scales[2] = {combiners[0].Inverse(), combiners[1].Inverse()};
    ForEachPair<kSides>([&](int q, int dim, int side, int octet) {
      if (attention.line(q) < 0) return;
      const float* pair = &totals[side][octet][2 * q];
      Bf16* to = op.out + int64_t{attention.line(q)} * kSides * kBlockSide + dim;
      *reinterpret_cast<uint32_t*>(to) = PackBf16(pair[0] * scales[q], pair[1] * scales[q]);
    });
  }
}

template <int kSides, typename Element>
void Launch(Stream& stream, const GqaParams& params) {
  const GqaOp& op = params.op;
  const GqaKernel& kernel = params.kernel;
  if (kernel.split) {
    const dim3 blocks(kernel.blocks, op.cache.heads * kernel.group_parts, op.rows.count);
    const int quads = op.rows.count * op.heads * op.cache.head_dim / 4;
    stream.Launch(AttendToSplitsKernel<kSides, Element>, {blocks, kThreads, kernel.shared_bytes}, params);
    stream.Launch(CombineSplitsKernel, {dim3(CeilDiv(quads, kThreads)), kThreads}, params);
  } else {
    stream.Launch(ListQueryTilesKernel, {dim3(1), kListThreads}, params);
    stream.Launch(GqaPrefillKernel<kSides, Element>, {dim3(kernel.blocks), kThreads, kernel.shared_bytes}, params);
  }
}

}  // namespace

void LaunchGqa(Stream& stream, const GqaParams& params) {
  const bool narrow = params.op.cache.head_dim == kBlockSide;
  if (params.op.cache.format == CacheFormat::kBf16) {
    (narrow ? Launch<1, Bf16> : Launch<2, Bf16>)(stream, params);
  } else {
    (narrow ? Launch<1, Fp8> : Launch<2, Fp8>)(stream, params);
  }
}

}  // namespace winnow::cuda
