// Sparse attention for many rows of many heads, on any GPU. A block takes 64 queries at a time, so it gathers each key
// once for all of them.
//
// Two warps share 16 queries, and each has half of every 64 dimensions: of the queries, which stay in its registers,
// and of the sums. They swap their halves of the dot products, and then both do the same softmax, so the probabilities
// never leave the registers.

#include "device/cuda/kernels/mla/key_tile_sm80.cuh"
#include "device/cuda/kernels/mla/prefill.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;
constexpr int kLineDims = 64;
constexpr int kLatentLines = kLatentDim / kLineDims;
constexpr int kKeyOctets = kTileKeys / kOctet;
constexpr int kListedTiles = kPrefillTileKeys / kTileKeys;  // In a ListedTile.

struct Shared {
  KeyTile keys[2];
  float4 dots[kAttentionWarps][kKeyOctets][kWarpSize];
  int jobs;
  int next_job;
};
static_assert(sizeof(Shared) <= kPortableDynamicBytes);

class PrefillWarp {
 public:
  __device__ PrefillWarp(const MlaPrefillParams& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ __forceinline__ void Run(const PrefillJob& job) {
    const ListedTile* const list = job.list();
    const int tiles = job.tiles() * kListedTiles;
    const auto token_of = [&](int tile) {
      return list[tile / kListedTiles].tokens[tile % kListedTiles * kTileKeys + KeyPiece().key];
    };
    if (tiles > 0) Fetch(token_of(0), 0);
    int next_token = tiles > 0 ? token_of(1) : 0;
    LoadQueries(job);
    const auto row_of = [&](int query) { return job.Has(query) ? job.Row(query) : 0; };
    const int rows[2] = {row_of(Query(0)), row_of(Query(1))};

    Sums sums = {};
    PrefillSoftmax softmax;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      KeyTile& keys = shared_.keys[tile % 2];
      AwaitCopies<0>();
      WidenKeys(params_.op.cache, keys);
      __syncthreads();
      const auto* words = reinterpret_cast<const uint32_t*>(list[tile / kListedTiles].masks) + tile % kListedTiles;
      const uint2 masks[2] = {{words[kListedTiles * rows[0]], ~0U}, {words[kListedTiles * rows[1]], ~0U}};

      float dots[4 * kKeyOctets];
      Score(keys, dots);
      const uint32_t decays = softmax.Weigh(dots, masks, params_.op.scale * static_cast<float>(M_LOG2E));
      if (tile + 1 < tiles) Fetch(next_token, (tile + 1) % 2);
      next_token = token_of(min(tile + 2, tiles - 1));
      Accumulate(keys, dots, decays, sums);
    }
    Store(job, sums, {softmax.Inverse(0), softmax.Inverse(1)});
  }

 private:
  static constexpr int kHalfOctets = kLineDims / 2 / kOctet;
  using Sums = float[kLatentLines * kHalfOctets][4];

  // The lane's upper query or its lower one.
  __device__ static int Query(int lower) { return Warp() / 2 * 16 + lower * 8 + Lane() / 4; }
  __device__ static int FirstDim() { return Warp() % 2 * (kLineDims / 2); }

  __device__ void Fetch(int token, int stage) const {
    FetchKeys(params_.op.cache, token, shared_.keys[stage]);
    CommitCopies();
  }

  __device__ __forceinline__ void LoadQueries(const PrefillJob& job) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const bool present = job.Has(Query(lower));
      const Bf16* query = params_.op.queries + job.Index(Query(lower)) * kKeyDim + FirstDim();
#pragma unroll
      for (int step = 0; step < 2 * kKeyLines; ++step) {
        const auto* words =
            reinterpret_cast<const uint32_t*>(query + step / 2 * kLineDims + step % 2 * 16) + Lane() % 4;
        (lower == 1 ? queries_[step].y : queries_[step].x) = present ? words[0] : 0;
        (lower == 1 ? queries_[step].w : queries_[step].z) = present ? words[4] : 0;
      }
    }
  }

  __device__ __forceinline__ void Score(KeyTile& keys, float (&dots)[4 * kKeyOctets]) const {
    const Bf16* const first = StagedKey(keys, Lane() % 8, FirstDim() + Lane() / 8 * kOctet);
    float own[kKeyOctets][4] = {};
#pragma unroll
    for (int line = 0; line < kKeyLines; ++line) {
#pragma unroll
      for (int i = 0; i < kKeyOctets; ++i) {
        const uint4 operand = LoadMatrices(first + i * kOctet * kKeyDim + line * kLineDims);
        Mma(own[i], queries_[2 * line], operand.x, operand.y);
        Mma(own[i], queries_[2 * line + 1], operand.z, operand.w);
      }
    }
#pragma unroll
    for (int i = 0; i < kKeyOctets; ++i) shared_.dots[Warp()][i][Lane()] = {own[i][0], own[i][1], own[i][2], own[i][3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kKeyOctets; ++i) {
      const float4 whole = float4{own[i][0], own[i][1], own[i][2], own[i][3]} + shared_.dots[Warp() ^ 1][i][Lane()];
      memcpy(dots + 4 * i, &whole, sizeof whole);
    }
  }

  __device__ __forceinline__ static void Accumulate(KeyTile& keys, const float* weights, uint32_t decays, Sums& sums) {
    if (!__all_sync(kAllLanes, decays == PrefillSoftmax::kNoDecay)) {
#pragma unroll
      for (int i = 0; i < 4 * kLatentLines * kHalfOctets; ++i) {
        sums[i / 4][i % 4] *= i % 4 < 2 ? UnpackBf16(decays).x : UnpackBf16(decays).y;
      }
    }
    const uint4 probabilities[2] = {PackFragment(weights), PackFragment(weights + 8)};
#pragma unroll
    for (int octet = 0; octet < kHalfOctets; ++octet) {
      const Bf16* const first = StagedKey(keys, Lane(), FirstDim() + octet * kOctet);
#pragma unroll
      for (int line = 0; line < kLatentLines; ++line) {
        const uint4 operand = LoadMatricesTransposed(first + line * kLineDims);
        Mma(sums[line * kHalfOctets + octet], probabilities[0], operand.x, operand.y);
        Mma(sums[line * kHalfOctets + octet], probabilities[1], operand.z, operand.w);
      }
    }
  }

  __device__ __forceinline__ void Store(const PrefillJob& job, const Sums& sums, float2 inverse_totals) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (!job.Has(Query(lower))) continue;
      const float factor = lower == 1 ? inverse_totals.y : inverse_totals.x;
      Bf16* const to = params_.attended + job.Index(Query(lower)) * kLatentDim + FirstDim() + Lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kLatentLines * kHalfOctets; ++i) {
        *reinterpret_cast<uint32_t*>(to + i / kHalfOctets * kLineDims + i % kHalfOctets * kOctet) =
            PackBf16(sums[i][2 * lower] * factor, sums[i][2 * lower + 1] * factor);
      }
    }
  }

  const MlaPrefillParams& params_;
  Shared& shared_;
  uint4 queries_[2 * kKeyLines];
};

__global__ __launch_bounds__(kThreads, 1) void Sm80MlaPrefillKernel(const __grid_constant__ MlaPrefillParams params) {
  auto& shared = *reinterpret_cast<Shared*>(DynamicShared());
  AwaitPredecessor();
  // One thread reads the count, since the last claim clears it.
  if (threadIdx.x == 0) shared.jobs = params.counters->query_tiles * PrefillJob::Parts(params);
  __syncthreads();
  PrefillWarp warp(params, shared);
  for (int job = blockIdx.x; job < shared.jobs; job = shared.next_job) {
    warp.Run(PrefillJob(params, job));
    __syncthreads();
    if (threadIdx.x == 0) shared.next_job = ClaimJob(*params.counters, shared.jobs);
    __syncthreads();
  }
}

}  // namespace

void LaunchSm80MlaPrefill(Stream& stream, const MlaPrefillParams& params) {
  stream.Launch(Sm80MlaPrefillKernel, {dim3(stream.gpu().multiprocessors), kThreads, sizeof(Shared)}, params);
}

}  // namespace winnow::cuda
