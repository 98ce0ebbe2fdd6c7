// Kimi Delta Attention in chunks of 16 tokens, on tensor cores. With S the state before a chunk, and the matrices that
// KdaChunk describes:
//   U = inverse (values - keys S)
//   results = queries S + scores U
//   S = diag(decay) S + end_keys' U
// The first kernel makes those matrices for all chunks at once. The second takes a sequence's chunks in order.

#include "device/cuda/kernels/kda/common.cuh"

namespace winnow::cuda {
namespace {

constexpr int kTokens = kKdaChunkTokens;
constexpr int kChunkQuads = sizeof(KdaChunk) / sizeof(uint4);
static_assert(kTokens == 16 && kPageTokens % kTokens == 0);

struct ChunkedParams {
  KdaOp op;
  KdaChunk* chunks;

  // No two chunks start in the same run of kTokens rows.
  __device__ uint4* Chunk(int first_row, int head) const {
    return reinterpret_cast<uint4*>(chunks + int64_t{first_row / kTokens} * op.heads + head);
  }
};

// Where a lane points ldmatrix for the 16 x 16 values of a tile from that column on.
template <int kStride>
__device__ const Bf16* MatrixRow(const Bf16 (&tile)[kTokens][kStride], int column = 0) {
  return &tile[Lane() % 16][column + Lane() / 16 * 8];
}

// A warp's 16 x 16 sums, as two of Mma's.
struct Sums {
  float at[2][4] = {};

  static __device__ int Row(int i) { return Lane() / 4 + i / 2 * 8; }
  static __device__ int Column(int half, int i) { return half * 8 + Lane() % 4 * 2 + i % 2; }

  // `b` is from LoadMatrices, and so has a row for each column of the sums...
  __device__ void AddProduct(const uint4& a, const uint4& b) {
    Mma(at[0], a, b.x, b.z);
    Mma(at[1], a, b.y, b.w);
  }
  // ...or from LoadMatricesTransposed.
  __device__ void AddProductTransposed(const uint4& a, const uint4& b) {
    Mma(at[0], a, b.x, b.y);
    Mma(at[1], a, b.z, b.w);
  }

  __device__ uint4 AsOperand() const {
    return {PackBf16(at[0][0], at[0][1]), PackBf16(at[0][2], at[0][3]), PackBf16(at[1][0], at[1][1]),
            PackBf16(at[1][2], at[1][3])};
  }

  // Calls visit(row, column, sum) for each of the lane's.
  template <typename Visit>
  __device__ void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) visit(Row(i % 4), Column(i / 4, i % 4), at[i / 4][i % 4]);
  }
};

// The first row of the chunk that starts in this block's rows, or -1.
__device__ int FindChunk(const KdaOp& op) {
  const Rows& rows = op.rows;
  const int row = blockIdx.y * kTokens + Lane() % kTokens;
  const int last = row + kTokens - 1 + op.recent.rewind;  // See KdaChunkRange.
  const bool starts = last < rows.count && rows.slot[row] >= 0 && rows.slot[last] == rows.slot[row] &&
                      rows.position[row] % kTokens == 0;
  const unsigned lanes = __ballot_sync(kAllLanes, starts);
  return lanes == 0 ? -1 : __shfl_sync(kAllLanes, row, __ffs(lanes) - 1);
}

// Leaves the keys divided by their decay in `end_keys`, whose place the decay's projections have until then.
__device__ void PrepareTokens(const KdaOp& op, int row, int head, KdaChunk& chunk) {
  KdaChunk::Tile* const tiles[] = {&chunk.queries, &chunk.keys, &chunk.values, &chunk.end_keys};
#pragma unroll
  for (int part = 0; part <= KdaOp::kDecay; ++part) {
    const int column = Lane() % 16 * 8;
    const Bf16* const from = op.recent.pass + int64_t{row} * op.recent.width + op.Column(part, head) + column;
#pragma unroll
    for (int i = 0; i < kTokens; i += 2) {
      const int token = i + Lane() / 16;
      CopyAsync(&(*tiles[part])[token][column], from + int64_t{token} * op.recent.width);
    }
  }
  CommitCopies();
  const KdaPast past(op, row, op.rows.position[row]);
  KdaConvolution convolutions[] = {
      {op, KdaOp::kQuery, head, past}, {op, KdaOp::kKey, head, past}, {op, KdaOp::kValue, head, past}};
  const KdaDecay decay(op, head);
  AwaitCopies<0>();
  __syncwarp();

  float4 log_decay = {};
#pragma unroll 4
  for (int token = 0; token < kTokens; ++token) {
    const auto own = [&](int part) { return &(*tiles[part])[token][4 * Lane()]; };
    const auto convolve = [&](int part) { return convolutions[part].Next(Load4(own(part))); };
    log_decay = log_decay + decay.Log2(Load4(own(KdaOp::kDecay)));
    const float4 query = KdaUnitLength(convolve(KdaOp::kQuery));
    const float4 key = KdaUnitLength(convolve(KdaOp::kKey));
    const float4 value = convolve(KdaOp::kValue);
    const float4 so_far = Exp2(log_decay);
    Store4(own(KdaOp::kQuery), query * so_far);
    Store4(own(KdaOp::kKey), key * so_far);
    Store4(own(KdaOp::kValue), value);
    Store4(own(KdaOp::kDecay), key * Exp2(log_decay * -1));
  }
  reinterpret_cast<float4*>(chunk.decay)[Lane()] = Exp2(log_decay);
  __syncwarp();
}

// By forward substitution, with a column in each lane. Lane t has token t's beta.
__device__ void Invert(const float (&overlaps)[kTokens][kTokens], float beta, KdaChunk& chunk) {
  float column[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    float sum = t == Lane() ? 1 : 0;
#pragma unroll
    for (int s = 0; s < t; ++s) sum = fmaf(-overlaps[t][s], column[s], sum);
    column[t] = sum * __shfl_sync(kAllLanes, beta, t);
    if (Lane() < kTokens) chunk.inverse[t][Lane()] = ToBf16(column[t]);
  }
}

// A block is one warp, and the grid is [heads, runs of kTokens rows].
__global__ __launch_bounds__(kWarpSize) void PrepareKdaChunksKernel(const __grid_constant__ ChunkedParams params) {
  __shared__ KdaChunk chunk;
  alignas(16) __shared__ float overlaps[kTokens][kTokens];
  AwaitPredecessor();
  const KdaOp& op = params.op;
  const int head = blockIdx.x;
  const int row = FindChunk(op);
  if (row < 0) return;
  const Bf16 beta = op.recent.pass[int64_t{row + Lane() % kTokens} * op.recent.width + op.Column(KdaOp::kBeta, head)];
  PrepareTokens(op, row, head, chunk);

  Sums by_keys, by_queries;
#pragma unroll
  for (int column = 0; column < kKdaDim; column += 16) {
    const uint4 keys = LoadMatrices(MatrixRow(chunk.end_keys, column));
    by_keys.AddProduct(LoadMatrices(MatrixRow(chunk.keys, column)), keys);
    by_queries.AddProduct(LoadMatrices(MatrixRow(chunk.queries, column)), keys);
  }
  by_keys.ForEach([&](int t, int s, float sum) { overlaps[t][s] = sum; });
  by_queries.ForEach([&](int t, int s, float sum) { chunk.scores[t][s] = ToBf16(s <= t ? sum : 0); });
  __syncwarp();
  Invert(overlaps, Sigmoid(ToFloat(beta)), chunk);
  const float4 decay = Load4(chunk.decay + 4 * Lane());
#pragma unroll
  for (auto& key : chunk.end_keys) Store4(key + 4 * Lane(), Load4(key + 4 * Lane()) * decay);
  __syncwarp();

  uint4* const out = params.Chunk(row, head);
#pragma unroll 8
  for (int i = Lane(); i < kChunkQuads; i += kWarpSize) out[i] = reinterpret_cast<const uint4*>(&chunk)[i];
}

// A warp holds 16 values' columns of the state, transposed, so that its sums can become an operand where they are.
class WarpState {
 public:
  static constexpr int kValues = 16;

  __device__ void Load(const float* from) {
    ForEach([&](int index, float& sum) { sum = from[index]; });
  }
  __device__ void Store(float* to) {
    ForEach([&](int index, float sum) { to[index] = sum; });
  }

  // Returns the transpose of its values' results.
  __device__ Sums Advance(const KdaChunk& chunk) {
    Sums recalled, results;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const uint4 state = tiles_[i].AsOperand();
      recalled.AddProduct(state, LoadMatrices(MatrixRow(chunk.keys, 16 * i)));
      results.AddProduct(state, LoadMatrices(MatrixRow(chunk.queries, 16 * i)));
      tiles_[i].ForEach([&](int /*value*/, int key, float& sum) { sum *= chunk.decay[16 * i + key]; });
    }
    const uint4 values = LoadMatricesTransposed(MatrixRow(chunk.values, Warp() * kValues));
    const auto missing = [](uint32_t pair, const float* sums) {
      return PackBf16(UnpackBf16(pair).x - sums[0], UnpackBf16(pair).y - sums[1]);
    };
    Sums solved;
    solved.AddProduct({missing(values.x, recalled.at[0]), missing(values.z, recalled.at[0] + 2),
                       missing(values.y, recalled.at[1]), missing(values.w, recalled.at[1] + 2)},
                      LoadMatrices(MatrixRow(chunk.inverse)));
    const uint4 updates = solved.AsOperand();
    results.AddProduct(updates, LoadMatrices(MatrixRow(chunk.scores)));
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      tiles_[i].AddProductTransposed(updates, LoadMatricesTransposed(MatrixRow(chunk.end_keys, 16 * i)));
    }
    return results;
  }

 private:
  static constexpr int kKeyTiles = kKdaDim / 16;

  // An index is the sum of the lane's part and a constant.
  template <typename Visit>
  __device__ void ForEach(Visit visit) {
    const int first = KdaStateIndex(Sums::Column(0, 0), Warp() * kValues + Sums::Row(0));
#pragma unroll
    for (int i = 0; i < 8 * kKeyTiles; ++i) {
      visit(first + KdaStateIndex(i / 4 * 8 + i % 2, i % 4 / 2 * 8), tiles_[i / 8].at[i / 4 % 2][i % 4]);
    }
  }

  Sums tiles_[kKeyTiles];
};

// Half of a block's warps hold the state. The others fetch the chunks, and finish each one's outputs in the next turn.
constexpr int kStateWarps = kKdaDim / WarpState::kValues;
constexpr int kHelperThreads = kStateWarps * kWarpSize;
constexpr int kScanThreads = 2 * kHelperThreads;
constexpr int kWarpTokens = kTokens / kStateWarps;
constexpr int kStages = 4;

struct ScanShared {
  KdaChunk stages[kStages];
  float results[2][kTokens][kKdaDim + 4];
};
static_assert(sizeof(ScanShared) <= kPortableSharedBytes);

// One head of a sequence's chunks.
class Scan {
 public:
  __device__ Scan(const ChunkedParams& params, int row) : params_(params), op_(params.op) {
    const KdaOp::Span span = op_.SpanOf(row, head_);
    const KdaChunkRange range(span, op_.recent.rewind);
    count_ = Uniform(range.IsEmpty() ? 0 : (range.end - range.begin) / kTokens);
    position_ = range.begin;
    row_ = row + range.begin - span.start;
  }

  __device__ void Run() const {
    if (count_ == 0) return;
    const bool helps = UniformWarp() >= kStateWarps;
    WarpState state;
    for (int chunk = 0; chunk < kStages - 1 && helps; ++chunk) Fetch(chunk);
    if (!helps && position_ > 0) state.Load(op_.State(op_.rows.slot[row_], head_));
    for (int chunk = 0; chunk <= count_; ++chunk) {
      AwaitCopies<kStages - 2>();
      __syncthreads();
      if (helps) {
        Fetch(chunk + kStages - 1);
        if (chunk > 0) Finish(chunk - 1);
      } else if (chunk < count_) {
        Advance(chunk, state);
      }
    }
    if (!helps) state.Store(op_.State(op_.rows.slot[row_], head_));
  }

 private:
  static __device__ ScanShared& Shared() { return *reinterpret_cast<ScanShared*>(DynamicShared()); }
  static __device__ int OwnToken(int i) { return (Warp() - kStateWarps) * kWarpTokens + i; }
  __device__ int64_t OutputIndex(int chunk, int i) const {
    return KdaOutputIndex(op_, row_ + chunk * kTokens + OwnToken(i), head_);
  }

  __device__ void Fetch(int chunk) const {
    if (chunk < count_) {
      const int thread = threadIdx.x - kHelperThreads;
      auto* const to = reinterpret_cast<uint4*>(Shared().stages + chunk % kStages) + thread;
      const uint4* const from = params_.Chunk(row_ + chunk * kTokens, head_) + thread;
#pragma unroll
      for (int i = 0; i < kChunkQuads; i += kHelperThreads) CopyAsyncIf(i + thread < kChunkQuads, to + i, from + i);
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i) PrefetchToL2(op_.gates + OutputIndex(chunk, i));
    }
    CommitCopies();
  }

  __device__ void Advance(int chunk, WarpState& state) const {
    const int last = (chunk + 1) * kTokens - 1;
    const int snapshot = op_.SnapshotSlot(row_ + last, position_ + last);
    state.Advance(Shared().stages[chunk % kStages]).ForEach([&](int value, int token, float sum) {
      Shared().results[chunk % 2][token][Warp() * WarpState::kValues + value] = sum;
    });
    if (Uniform(snapshot) < 0) return;
    state.Store(op_.State(snapshot, head_));
    op_.CompleteSnapshot(row_ + last, head_, threadIdx.x, kStateWarps * kWarpSize);
  }

  __device__ void Finish(int chunk) const {
    float4 outputs[kWarpTokens];
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) outputs[i] = Load4(op_.gates + OutputIndex(chunk, i));
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      outputs[i] = KdaOutput(op_, Load4(Shared().results[chunk % 2][OwnToken(i)] + 4 * Lane()), outputs[i]);
    }
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) Store4(op_.out + OutputIndex(chunk, i), outputs[i]);
  }

  const ChunkedParams& params_;
  const KdaOp& op_;
  const int head_ = blockIdx.x;
  int count_;
  int position_;  // These two are of the first chunk.
  int row_;
};

__global__ __launch_bounds__(kScanThreads, 1) void ScanKdaChunksKernel(const __grid_constant__ ChunkedParams params) {
  AwaitPredecessor();
  ForEachKdaSequence(params.op, [&](int row) { Scan(params, row).Run(); });
}

}  // namespace

void LaunchChunkedKda(Stream& stream, const KdaOp& op, KdaChunk* chunks) {
  const ChunkedParams params{op, chunks};
  stream.Launch(PrepareKdaChunksKernel, {dim3(op.heads, CeilDiv(op.rows.count, kTokens)), kWarpSize}, params);
  stream.Launch(ScanKdaChunksKernel, {KdaSequenceBlocks(op), kScanThreads, sizeof(ScanShared)}, params);
}

}  // namespace winnow::cuda
