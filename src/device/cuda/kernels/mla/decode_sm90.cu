// Sparse attention for few rows of many heads, on Hopper. A block holds a whole split of 128 keys in shared memory, so
// a split is one GEMM, one softmax and another GEMM. Keys are the tensor cores' A operand and heads the B operand,
// so with few rows a block can take fewer heads, at the same arithmetic.
//
// Splits are dealt out to four runs. A split's sums are rounded to BF16 and added to its run's, which are rounded in
// turn. With few rows each split has its own block, and the next kernel does all that. With more, a block takes a run.

#include <cfloat>

#include "device/cuda/kernels/common/attention_math.cuh"
#include "device/cuda/kernels/common/ptx_sm90.cuh"
#include "device/cuda/kernels/mla/key_tile_sm80.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 2 * kWarpgroupWarps;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = kDecodeSplitKeys;
constexpr int kKeyOctets = kKeyDim / kOctet;
static_assert(kKeys == kWarps * 16 && kKeyParts == 4 && kRopeDim == 64);

// Keys or queries, as panels of 64 dimensions: see SharedOperand. Odd panels swap neighbouring octets, so that threads
// which each widen 16 codes meet no bank conflicts.
template <int kLines>
struct Panels {
  uint4 octets[kKeyOctets / 8][kLines][8];

  __device__ uint4& operator()(int line, int octet) {
    return octets[octet >> 3][line][(octet ^ (octet >> 3 & 1) ^ line) & 7];
  }
};

template <int kHeads>
struct Shared {
  Panels<kKeys> keys;  // No value comes from the last panel, so the probabilities then take its place.
  Panels<kHeads> queries;
  float4 scales[kKeys];
  float2 peaks[kWarps][kHeads / 2];
  float2 totals[kWarps][kHeads / 2];
  float4 factors[kHeads / 2];  // Fold's, for two heads.
};

static_assert(sizeof(Shared<64>) <= size_t{227} * 1024);

#if WINNOW_HOPPER

constexpr int kSumOctets = kLatentDim / kOctet;
constexpr float kNoPeak = -FLT_MAX;  // Of a split without keys. Unlike infinity, it can be subtracted from itself.

// A warp copies 16 keys, eight threads to each, in parts of 128 dimensions. The rotated ones make a fifth part. FP8
// codes land in the first of their values' two panels, and are widened there. See key_tile_sm80.cuh.
class Gatherer {
 public:
  static constexpr int kParts = kKeyParts + 1;

  __device__ Gatherer(const LatentCache& cache, Panels<kKeys>& keys, float4* scales)
      : cache_(cache), keys_(keys), scales_(scales) {}

  // Each of the first 16 lanes gives a token. A negative one's key is zero.
  __device__ void Aim(int token) {
#pragma unroll
    for (int i = 0; i < 4; ++i) tokens_[i] = __shfl_sync(kAllLanes, token, Line(i) % 16);
  }

  // `wanted` has a bit for each of the warp's keys.
  __device__ void Fetch(int part, uint32_t wanted = kAllLanes) const {
    const auto copy = [&](int byte, auto place) {
      const std::byte* from = cache_.keys + byte;
      const auto key_bytes = static_cast<uint32_t>(LatentKeyBytes(cache_.format));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        CopyOrZeroIf(wanted >> Lane() / 8 & 1 << 4 * i, place(i), from + uint64_t{key_bytes} * max(tokens_[i], 0),
                     tokens_[i] >= 0);
      }
    };
    if (HasCodes(part)) {
      copy(part * 128 + Piece() * 16, [&](int i) { return &Octet(part, i, Piece()); });
      if (part == 0 && Piece() == 0) copy(offsetof(Fp8Key, scales), [&](int i) { return scales_ + Line(i); });
    } else {
      const int byte = (cache_.format == CacheFormat::kFp8 ? offsetof(Fp8Key, rope) : part * 256) + Piece() * 16;
      copy(byte, [&](int i) { return &Octet(part, i, Piece()); });
      if (part < kKeyParts) copy(byte + 128, [&](int i) { return &Octet(part, i, Piece() + 8); });
    }
  }

  // A whole warp calls this once its copies of the part have arrived.
  __device__ void Widen(int part) const {
    if (!HasCodes(part)) return;
    uint4 codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = Octet(part, i, Piece());
    __syncwarp();
    float scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = (&scales_[Line(i)].x)[part];
    WithFp8Widener(fmaxf(fmaxf(scales[0], scales[1]), fmaxf(scales[2], scales[3])), [&](auto widen) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t factors = widen.Factors(scales[i]);
        Octet(part, i, 2 * Piece()) = widen(codes[i].x, codes[i].y, factors);
        Octet(part, i, 2 * Piece() + 1) = widen(codes[i].z, codes[i].w, factors);
      }
    });
  }

 private:
  __device__ static int Line(int i) { return Warp() * 16 + Lane() / 8 + 4 * i; }
  __device__ static int Piece() { return Lane() % 8; }

  // The swizzle repeats from part to part and every 8 lines, which the compiler does not see.
  __device__ uint4& Octet(int part, int i, int octet) const {
    return (&keys_(Line(i % 2), octet))[(part * 2 * kKeys + i / 2 * 8) * 8];
  }

  __device__ bool HasCodes(int part) const { return cache_.format == CacheFormat::kFp8 && part < kKeyParts; }

  const LatentCache& cache_;
  Panels<kKeys>& keys_;
  float4* scales_;
  int tokens_[4];
};

// One block's work on kHeads heads of a row. In a GEMM's result, a thread has two keys or dimensions, 8 apart, for
// two heads of each tile of 8. Whatever is one number for a head is held by lane head / 2.
template <int kHeads, bool kWholeRun>
class SplitBlock {
 public:
  __device__ explicit SplitBlock(const MlaDecodeParams& params)
      : params_(params),
        op_(params.op),
        shared_(SwizzledShared<Shared<kHeads>>()),
        gatherer_(op_.cache, shared_.keys, shared_.scales),
        heads_(op_.heads - static_cast<int>(blockIdx.x) * kHeads),
        first_query_(blockIdx.z * op_.heads + blockIdx.x * kHeads),
        warpgroup_(UniformWarp() / kWarpgroupWarps) {}

  __device__ void Run() {
    Start();
    float sums[kKeyParts][kSums] = {};
    int split = blockIdx.y;
    for (bool more = true; more; split += kSplitRuns) {
      float dots[kSums] = {};
      Score(dots);
      const float2 peak = Weigh(dots);
      if constexpr (kWholeRun) {
        more = __syncthreads_or(Advance());
        StoreNorms(split, peak, Total());
        AddToRun(sums, more);
      } else {
        more = false;
        __syncthreads();
#pragma unroll
        for (int part = 0; part < kKeyParts; ++part) StartSumming(part, sums[part]);
        StoreNorms(split, peak, Total());
#pragma unroll
        for (auto& part : sums) WaitWgmma(part);
      }
    }
    for (; kWholeRun && split < kMaxDecodeSplits; split += kSplitRuns) StoreNorms(split, {kNoPeak, kNoPeak}, {});
    Store(sums);
  }

 private:
  static constexpr int kTiles = kHeads / 8;
  static constexpr int kSums = 4 * kTiles;
  static constexpr int kPartials = MlaDecodePartials(kWholeRun);
  static constexpr int kSplits = kMaxDecodeSplits / kPartials;

  __device__ static bool HoldsHeads() { return threadIdx.x < kHeads / 2; }

  // Keys that are older than any row of this pass are fetched while the kernel before this one runs.
  __device__ void Start() {
    if (params_.selection_is_fresh) AwaitPredecessor();
    const int row = blockIdx.z;
    const int slot = __ldcg(op_.rows.slot + row);
    const int newest_old = __ldcg(op_.rows.position + row) - op_.rows.count;
    int positions[kSplits];
#pragma unroll
    for (int i = 0; i < kSplits; ++i) {
      const int key = (blockIdx.y + i * kSplitRuns) * kKeys + Warp() * 16 + Lane() % 16;
      positions[i] = key < op_.top_k ? __ldcg(op_.selection + row * op_.top_k + key) : -1;
    }
#pragma unroll
    for (int i = 0; i < kSplits; ++i) {
      tokens_[i] = slot >= 0 && positions[i] >= 0 ? static_cast<int>(op_.page_table.Locate(slot, positions[i])) : -1;
    }
    gatherer_.Aim(tokens_[0]);

    uint32_t wanted = __ballot_sync(kAllLanes, positions[0] <= newest_old);
    if (params_.selection_is_fresh) wanted = 0;
#pragma unroll 1
    for (int waited = 0; waited < 2; ++waited, wanted = ~wanted) {
      if (waited) AwaitPredecessor();
#pragma unroll 1
      for (int part = 0; part < Gatherer::kParts; ++part) {
        if (waited) FetchQueries(part);
        if (wanted != 0) gatherer_.Fetch(part, wanted);
        CommitCopies();
      }
    }
  }

  __device__ void FetchQueries(int part) {
    const int octet = 16 * part + threadIdx.x % 16;
#pragma unroll
    for (int first = 0; first < kHeads; first += kThreads / 16) {
      const int head = first + threadIdx.x / 16;
      const Bf16* from = op_.queries + (first_query_ + min(head, heads_ - 1)) * kKeyDim + octet * kOctet;
      CopyAsyncIf(head < kHeads && octet < kKeyOctets, &shared_.queries(head, octet),
                  reinterpret_cast<const uint4*>(from));
    }
  }

  // Moves on to the run's next split, and returns whether this lane's key is in it.
  __device__ bool Advance() {
#pragma unroll
    for (int i = 0; i + 1 < kSplits; ++i) tokens_[i] = tokens_[i + 1];
    tokens_[kSplits - 1] = -1;
    gatherer_.Aim(tokens_[0]);
    return tokens_[0] >= 0;
  }

  // A warpgroup takes 64 keys. Each part is multiplied while the next arrives and is widened.
  __device__ void Score(float (&dots)[kSums]) {
    SharedOperand keys(shared_.keys.octets[0][64 * warpgroup_]);
    SharedOperand queries(&shared_.queries);
    const auto multiply_panel = [&] {
      FenceWgmma();
#pragma unroll
      for (int step = 0; step < 4; ++step) WarpgroupMma(dots, keys + step * 32, queries + step * 32, true);
      CommitWgmma();
      keys = keys + kKeys * 128;
      queries = queries + kHeads * 128;
    };
    PinSums(dots);
#pragma unroll 1
    for (int part = 0;; ++part) {
      AwaitCopies<Gatherer::kParts - 1>();
      CommitCopies();  // An empty group, so that the next part is as far from the last.
      gatherer_.Widen(part);
      PublishOperands();
      __syncthreads();
      multiply_panel();
      if (part == kKeyParts) break;
      multiply_panel();
    }
    WaitWgmma(dots);
  }

  // Over the warp's keys, in an order that does not depend on kHeads. Lanes drop half of their heads at each step.
  template <typename Combine>
  __device__ static float2 ReduceKeys(const float (&values)[kSums], Combine combine) {
    const auto both = [&](float2 a, float2 b) { return float2{combine(a.x, b.x), combine(a.y, b.y)}; };
    float2 pairs[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      pairs[i] = both({values[4 * i], values[4 * i + 1]}, {values[4 * i + 2], values[4 * i + 3]});
    }
#pragma unroll
    for (int half = 4; half > 0; half /= 2) {
      const bool upper = Lane() & 4 * half;
#pragma unroll
      for (int i = 0; i < min(half, kTiles); ++i) {
        const float2 low = pairs[i];
        const float2 high = pairs[(i + half) % kTiles];
        pairs[i] = both(upper ? high : low, ShuffleXor(upper ? low : high, 4 * half));
      }
    }
    return pairs[0];
  }

  // Leaves the probabilities in shared memory, as a line of 64 keys for each warpgroup and head. Returns the peaks,
  // which are whole numbers of bits, so that scaling a sum from one to another is exact.
  __device__ float2 Weigh(float (&dots)[kSums]) {
    const float scale = op_.scale * static_cast<float>(M_LOG2E);
    const uint32_t present = __ballot_sync(kAllLanes, tokens_[0] >= 0) >> Lane() / 4;
#pragma unroll
    for (int i = 0; i < kSums; ++i) dots[i] = present >> i % 4 / 2 * 8 & 1 ? __fmul_rn(dots[i], scale) : -INFINITY;
    const int pair = Lane() % (kHeads / 2);
    shared_.peaks[Warp()][pair] = ReduceKeys(dots, Max{});
    __syncthreads();
    float2 peak = {kNoPeak, kNoPeak};
#pragma unroll
    for (const auto& of_warp : shared_.peaks) peak = {fmaxf(peak.x, of_warp[pair].x), fmaxf(peak.y, of_warp[pair].y)};
    peak = {ceilf(peak.x), ceilf(peak.y)};

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int holder = 4 * tile + Lane() % 4;
      const float2 its = {__shfl_sync(kAllLanes, peak.x, holder), __shfl_sync(kAllLanes, peak.y, holder)};
      float* four = dots + 4 * tile;
      const uint2 packed =
          PackBf16({Exp2(four[0] - its.x), Exp2(four[1] - its.y), Exp2(four[2] - its.x), Exp2(four[3] - its.y)});
      const int line = 64 * warpgroup_ + 8 * tile + Lane() % 8;
      StoreMatricesTransposed(&shared_.keys(line, kSumOctets + Warp() % kWarpgroupWarps * 2 + Lane() / 8 % 2), packed);
      const float4 rounded = UnpackBf16(packed);
      memcpy(four, &rounded, sizeof(rounded));
    }
    shared_.totals[Warp()][pair] = ReduceKeys(dots, Add{});
    if (kWholeRun && HoldsHeads()) {
      const float2 factors[2] = {combiners_[0].Add({peak.x, 0}), combiners_[1].Add({peak.y, 0})};
      shared_.factors[pair] = {factors[0].x, factors[0].y, factors[1].x, factors[1].y};
    }
    PublishOperands();
    return peak;
  }

  __device__ float2 Total() const {
    float2 total = {};
    if (!HoldsHeads()) return total;
#pragma unroll
    for (const auto& of_warp : shared_.totals) total = {total.x + of_warp[Lane()].x, total.y + of_warp[Lane()].y};
    return total;
  }

  __device__ void StoreNorms(int split, float2 peak, float2 total) const {
    float2* to = params_.norms + (first_query_ + 2 * Lane()) * kMaxDecodeSplits + split;
    if (HoldsHeads() && 2 * Lane() < heads_) to[0] = {peak.x, total.x};
    if (HoldsHeads() && 2 * Lane() + 1 < heads_) to[kMaxDecodeSplits] = {peak.y, total.y};
  }

  // A warpgroup takes one of the part's two panels.
  __device__ void StartSumming(int part, float (&sums)[kSums]) {
    const SharedOperand values(shared_.keys.octets[2 * part + warpgroup_]);
    const SharedOperand probabilities(shared_.keys.octets[kSumOctets / 8]);
    BeginWgmma(sums);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      WarpgroupMma</*kTransposeA=*/true>(sums, values + step * 16 * 128,
                                         probabilities + (step / 4 * 64 * 128 + step % 4 * 32), step > 0);
    }
    CommitWgmma();
  }

  // If there is another split, each of its parts is fetched as soon as its place is free.
  __device__ void AddToRun(float (&run)[kKeyParts][kSums], bool more) {
    const auto replace = [&](int part) {
      __syncthreads();
      gatherer_.Fetch(part);
      CommitCopies();
    };
    float sums[kSums];
#pragma unroll
    for (int part = 0; part < kKeyParts; ++part) {
      StartSumming(part, sums);
      if (more && part > 0) replace(part - 1);
      WaitWgmma(sums);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float4 factors = shared_.factors[4 * tile + Lane() % 4];
        const float* four = sums + 4 * tile;
        const float4 rounded = UnpackBf16(PackBf16({four[0], four[1], four[2], four[3]}));
        float* to = run[part] + 4 * tile;
        to[0] = SoftmaxCombiner::Apply({factors.x, factors.y}, to[0], rounded.x);
        to[1] = SoftmaxCombiner::Apply({factors.z, factors.w}, to[1], rounded.y);
        to[2] = SoftmaxCombiner::Apply({factors.x, factors.y}, to[2], rounded.z);
        to[3] = SoftmaxCombiner::Apply({factors.z, factors.w}, to[3], rounded.w);
      }
    }
    if (!more) return;
    replace(kKeyParts - 1);
    gatherer_.Fetch(kKeyParts);
    CommitCopies();
  }

  // In the order in which threads hold them. See LatentDim.
  __device__ void Store(const float (&sums)[kKeyParts][kSums]) const {
    const int own = Lane() % 4 * 2;
    uint4* to = reinterpret_cast<uint4*>(params_.sums) + ((first_query_ + own) * kPartials + blockIdx.y) * kSumOctets +
                threadIdx.x / 4;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int head = i / 2 * 8 + i % 2;
      const auto word = [&](int part) {
        return PackBf16(sums[part][i / 2 * 4 + i % 2], sums[part][i / 2 * 4 + i % 2 + 2]);
      };
      if (own + head < heads_) to[head * kPartials * kSumOctets] = {word(0), word(1), word(2), word(3)};
    }
  }

  const MlaDecodeParams& params_;
  const MlaOp& op_;
  Shared<kHeads>& shared_;
  Gatherer gatherer_;
  int heads_;  // From the block's first on.
  int first_query_;
  int warpgroup_;
  int tokens_[kSplits];  // Of key Lane() % 16 among the warp's, in this split and those to come.
  SoftmaxCombiner combiners_[2];
};

#endif

// The grid is [head groups, splits or runs, rows].
template <int kHeads, bool kWholeRun>
__global__ __launch_bounds__(kThreads, kHeads <= 16
                                           ? 3
                                           : 1) void MlaDecodeKernel(const __grid_constant__ MlaDecodeParams params) {
#if WINNOW_HOPPER
  SplitBlock<kHeads, kWholeRun>(params).Run();
#endif
}

constexpr int kCombineThreads = 128;
constexpr int kSumWords = kLatentDim / 2;

// Of the low half of a word of sums. That of the high half differs by 8.
__device__ uint32_t LatentDim(uint32_t word) {
  const uint32_t warp = word / kWarpSize;
  return word % 4 * kKeyScaleDims + warp * 16 + warp / kWarpgroupWarps * 8 + word / 4 % 8;
}

// Combines kCount sums, of splits or of runs. Taking them to their common peak in one go gives the bits that
// SoftmaxCombiner gives one by one.
template <int kCount>
__global__ __launch_bounds__(kCombineThreads) void CombineRunsKernel(const __grid_constant__ MlaDecodeParams params) {
  constexpr int kWords = kMaxDecodeSplits / kCount;
  struct alignas(4 * kWords) Words {
    uint32_t at[kWords];
  };
  const uint32_t thread = blockIdx.x * kCombineThreads + threadIdx.x;
  const uint32_t query = thread * kWords / kSumWords;
  const uint32_t first_word = thread * kWords % kSumWords;
  const Words* from = reinterpret_cast<const Words*>(params.sums + query * kCount * kLatentDim) + first_word / kWords;
  ReleaseSuccessor();  // The value GEMM, which reads only weights until it has waited.
  AwaitPredecessor();
  if (query >= params.Queries()) return;

  const int split = Lane() % kMaxDecodeSplits;
  const float2 norm = params.norms[query * kMaxDecodeSplits + split];
  Words parts[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) parts[i] = from[i * kSumWords / kWords];

  const float peak = WarpMax(norm.x);
  float factor = Exp2(norm.x - peak);
  const float total = WarpReduce(Lane() == split ? norm.y * factor : 0, Add{});
#pragma unroll
  for (int mask = kCount; mask < kMaxDecodeSplits; mask *= 2) factor = fmaxf(factor, ShuffleXor(factor, mask));

  float2 sums[kWords] = {};
#pragma unroll
  for (int run = 0; run < kSplitRuns; ++run) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      float2 sum = {};
#pragma unroll
      for (int i = run; i < kCount; i += kSplitRuns) {
        const float its = __shfl_sync(kAllLanes, factor, i);
        const float2 part = UnpackBf16(parts[i].at[word]);
        sum = {fmaf(part.x, its, sum.x), fmaf(part.y, its, sum.y)};
      }
      if (kCount > kSplitRuns) sum = UnpackBf16(PackBf16(sum.x, sum.y));
      sums[word] = {sums[word].x + sum.x, sums[word].y + sum.y};
    }
  }
  if (params.op.log_totals != nullptr && first_word == 0) params.op.log_totals[query] = peak + log2f(total);
  const float inverse = total == 0 ? 0 : __fdividef(1, total);
  Bf16* to = params.attended + query * kLatentDim;
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const uint32_t pair = PackBf16(sums[word].x * inverse, sums[word].y * inverse);
    const uint32_t dim = LatentDim(first_word + word);
    to[dim] = {static_cast<uint16_t>(pair)};
    to[dim ^ 8] = {static_cast<uint16_t>(pair >> 16)};
  }
}

template <int kHeads, bool kWholeRun>
void Launch(Stream& stream, const MlaDecodeParams& params) {
  constexpr int kPartials = MlaDecodePartials(kWholeRun);
  const dim3 blocks(CeilDiv(params.op.heads, kHeads), kPartials, params.op.rows.count);
  stream.Launch(MlaDecodeKernel<kHeads, kWholeRun>, {blocks, kThreads, sizeof(Shared<kHeads>)}, params);
  const int threads = params.Queries() * kSumWords * kPartials / kMaxDecodeSplits;
  stream.Launch(CombineRunsKernel<kPartials>, {dim3(CeilDiv(threads, kCombineThreads)), kCombineThreads}, params);
}

}  // namespace

void LaunchMlaDecode(Stream& stream, const MlaDecodeParams& params) {
  const int heads = params.kernel.block_heads;
  if (params.kernel.whole_runs) {
    (heads == 32 ? Launch<32, true> : Launch<64, true>)(stream, params);
  } else {
    (heads == 16 ? Launch<16, false> : heads == 32 ? Launch<32, false> : Launch<64, false>)(stream, params);
  }
}

}  // namespace winnow::cuda
