// Sparse attention for many rows, on Hopper. A block takes 64 queries at a time: the heads of one row, or with fewer
// heads those of several rows, which attend to the union of their selections under a mask for each.
//
// The score warpgroup keeps the queries in registers and turns each tile of keys into probabilities. Two
// output warpgroups each keep half of the latent dimensions' sums, and gather that half of the keys. They sum one tile
// while the score warpgroup does the softmax of the next, and meanwhile a third tile arrives.

#include "device/cuda/kernels/mla/key_tile_sm90.cuh"
#include "device/cuda/kernels/mla/prefill.cuh"

namespace winnow::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr size_t kSharedBytes = size_t{227} * 1024;

#if WINNOW_HOPPER

constexpr int kStages = 3;
static_assert(kBlockQueries == kPanelLines);

struct alignas(16) Stage {
  uint2 masks[kMaxQueryTileRows];
  uint32_t decays[kBlockQueries / 2];  // Of the sums so far, for each quad's two queries. They are powers of two.
  Barrier fetched[2];
  Barrier scored;
  Barrier weighed;
  Barrier summed[2];
};

struct Shared {
  PrefillKeyTile tiles[kStages];
  // What the score warpgroup has no registers for: the queries' rotated dimensions, and the last 16 of the others.
  Panel query_rope;
  union {
    uint4 query_rest[2][kBlockQueries];
    float2 inverse_totals[kBlockQueries / 2];  // Once the last tile is scored.
  };
  Stage stages[kStages];
  int jobs;
  int next_job;
};
static_assert(sizeof(Shared) <= kSharedBytes);

enum NumberedBarrier : uint8_t { kQueriesFetched = 1, kQueriesTaken, kTileScored, kJobWeighed, kHalfStored };

// A place in the ring, which runs on from job to job.
struct Cursor {
  int stage = 0;
  int parity = 0;

  __device__ Cursor operator+(int steps) const {
    return stage + steps < kStages ? Cursor{stage + steps, parity} : Cursor{stage + steps - kStages, parity ^ 1};
  }
};

// In every warpgroup a warp has the same 16 queries, and each quad of lanes an upper and a lower one of them.
__device__ int FirstQuery() { return Warp() % kWarpgroupWarps * 16; }
__device__ int Quad() { return threadIdx.x % kWarpgroupThreads / 4; }

// Where a lane points LoadMatrices or StoreMatrices, for the 16 x 16 values of a step.
__device__ uint4* Fragment(Panel& panel, int step) {
  return &panel(FirstQuery() + Lane() % 16, 2 * step + Lane() / 16);
}

template <CacheFormat kFormat>
class ScoreWarpgroup {
 public:
  __device__ ScoreWarpgroup(const MlaPrefillParams& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ void Run(const PrefillJob& job) {
    const int tiles = job.tiles();
    const auto row = [&](int lower) {
      return min(job.Row(FirstQuery() + Lane() / 4 + lower * 8), params_.query_tile_rows - 1);
    };
    const int rows[2] = {row(0), row(1)};
    Queries queries;
    TakeQueries(queries);

    PrefillSoftmax softmax;
    for (int tile = 0; tile < tiles; ++tile, at_ = at_ + 1) {
      Stage& stage = shared_.stages[at_.stage];
      float dots[32];
      StartScores(queries, dots);
      stage.scored.ArriveAsWarp();
      const uint2 masks[2] = {stage.masks[rows[0]], stage.masks[rows[1]]};
      WaitWgmma(dots);
      stage.decays[Quad()] = softmax.Weigh(dots, masks, params_.op.scale * static_cast<float>(M_LOG2E));
      SyncAt(kTileScored, kWarpgroupThreads);  // No warp still reads the rotated keys.
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        StoreMatrices(Fragment(shared_.tiles[at_.stage].rope, step), PackFragment(dots + 8 * step));
      }
      PublishOperands();
      stage.weighed.ArriveAsWarp();
    }
    shared_.inverse_totals[Quad()] = {softmax.Inverse(0), softmax.Inverse(1)};
  }

 private:
  static constexpr int kHalfSteps = kLatentDim / 2 / 16;
  static constexpr int kHeldSteps = 2 * kHalfSteps - 1;
  using Queries = uint4[kHeldSteps];

  __device__ void TakeQueries(Queries& queries) const {
    const auto fragment = [&](int step) {
      const int octet = HalfTile<kFormat>::OctetAt(step % kHalfSteps / 4, step % 4 * 2 + Lane() / 16);
      Panel& panel = shared_.tiles[(at_ + 2).stage].latent[step / kHalfSteps][octet / 8];
      return &panel(FirstQuery() + Lane() % 16, octet % 8);
    };
    SyncAt(kQueriesFetched, kThreads);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) queries[step] = LoadMatrices(reinterpret_cast<Bf16*>(fragment(step)));
    shared_.query_rest[Lane() / 16][FirstQuery() + Lane() % 16] = *fragment(kHeldSteps);
    PublishOperands();
    SyncAt(kQueriesTaken, kThreads);
  }

  __device__ void StartScores(const Queries& queries, float (&dots)[32]) const {
    const SharedOperand tile(&shared_.tiles[at_.stage]);
    const auto keys = [&](int step) { return tile + (step / 4 * sizeof(Panel) + step % 4 * 32); };
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step % kHalfSteps == 0) {
        shared_.stages[at_.stage].fetched[step / kHalfSteps].Await(at_.parity);
        PublishOperands();  // For the output warpgroups, whose copies may land while they do other things.
        FenceWgmma();
      }
      WarpgroupMma(dots, queries[step], keys(step), step > 0);
    }
    WarpgroupMma(dots, SharedOperand::Plain(shared_.query_rest), keys(kHeldSteps), true);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      WarpgroupMma(dots, SharedOperand(&shared_.query_rope) + step * 32, keys(kHeldSteps + 1 + step), true);
    }
    CommitWgmma();
  }

  const MlaPrefillParams& params_;
  Shared& shared_;
  Cursor at_;
};

template <CacheFormat kFormat>
class OutputWarpgroup {
 public:
  __device__ OutputWarpgroup(const MlaPrefillParams& params, Shared& shared, int half)
      : params_(params), shared_(shared), half_(half) {}

  __device__ void Run(int index) {
    const PrefillJob job(params_, index);
    const int tiles = job.tiles();
    list_ = job.list();
    Start(job, tiles);

    float sums[128] = {};
    for (int tile = 0; tile < tiles; ++tile, at_ = at_ + 1) {
      Stage& stage = shared_.stages[at_.stage];
      const int4 tokens = Tokens(min(tile + kStages, tiles - 1));
      stage.weighed.Await(at_.parity);
      Decay(sums, stage.decays[Quad()]);
      // Sums that began at once would only delay the next scores, and leave the tensor cores idle during their softmax.
      if ((kFormat == CacheFormat::kBf16 || half_ == 1) && tile + 1 < tiles)
        shared_.stages[(at_ + 1).stage].scored.Await((at_ + 1).parity);
      StartSums(sums);
      WaitWgmma(sums);
      stage.summed[half_].ArriveAsWarp();
      stage.summed[half_].Await(at_.parity);
      if (tile + kStages < tiles) Fetch(tile + kStages, tokens, at_);
      CommitCopies();
      if (tile + 2 < tiles) Deliver<1>(at_ + 2);
    }
    SyncAt(kJobWeighed, kThreads);
    Store(PrefillJob(params_, index), sums);
  }

 private:
  using Half = HalfTile<kFormat>;

  __device__ Half HalfAt(Cursor at) const { return {shared_.tiles[at.stage], half_}; }

  __device__ int4 Tokens(int tile) const {
    const int32_t* tokens = list_[tile].tokens + Half::Line(0);
    return {tokens[0], tokens[16], tokens[32], tokens[48]};
  }

  // The queries pass through the place of the third tile.
  __device__ void Start(const PrefillJob& job, int tiles) const {
    int4 tokens[kStages];
#pragma unroll
    for (int tile = 0; tile < kStages; ++tile) tokens[tile] = tile < tiles ? Tokens(tile) : int4{};
    const auto fetch = [&](int tile) {
      if (tile < tiles) Fetch(tile, tokens[tile], at_ + tile);
      CommitCopies();
    };
    FetchQueries(job);
    fetch(0);
    fetch(1);
    AwaitCopies<2>();
    ArriveAt(kQueriesFetched, kThreads);
    if (tiles > 0) Deliver<1>(at_);
    SyncAt(kQueriesTaken, kThreads);
    fetch(2);
    if (tiles > 1) Deliver<1>(at_ + 1);
  }

  __device__ void FetchQueries(const PrefillJob& job) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = Half::Line(i);
      const bool present = job.Has(line);
      const auto* query = reinterpret_cast<const uint4*>(params_.op.queries + job.Index(present ? line : 0) * kKeyDim);
#pragma unroll
      for (int panel = 0; panel < Half::kOctets / 8; ++panel) {
        CopyAsync(&shared_.tiles[(at_ + 2).stage].latent[half_][panel](line, Half::Piece()),
                  query + half_ * Half::kOctets + 8 * panel + Half::Piece(), present);
      }
      if (half_ == 0) continue;
      CopyAsync(&shared_.query_rope(line, Half::Piece()), query + 2 * Half::kOctets + Half::Piece(), present);
    }
    CommitCopies();
  }

  // The first output warpgroup also brings the masks, and the second the rotated keys.
  __device__ void Fetch(int tile, int4 tokens, Cursor at) const {
    Stage& stage = shared_.stages[at.stage];
    HalfAt(at).FetchLatents(params_.op.cache, tokens);
    if (half_ == 0) {
      CopyAsyncIf(threadIdx.x < sizeof stage.masks / sizeof(uint4), reinterpret_cast<uint4*>(stage.masks) + threadIdx.x,
                  reinterpret_cast<const uint4*>(list_[tile].masks) + threadIdx.x);
    } else {
      if (tile >= kStages) stage.summed[0].Await(at.parity);  // Both read the probabilities that lie there.
      HalfAt(at).FetchRope(params_.op.cache, tokens);
    }
    if (kFormat == CacheFormat::kBf16) stage.fetched[half_].ArriveAfterCopies();
  }

  template <int kLaterFetches>
  __device__ void Deliver(Cursor at) const {
    if constexpr (kFormat != CacheFormat::kBf16) {
      AwaitCopies<kLaterFetches>();
      HalfAt(at).Widen();
      shared_.stages[at.stage].fetched[half_].ArriveAsWarp();
    }
  }

  __device__ static void Decay(float (&sums)[128], uint32_t decays) {
    if (__all_sync(kAllLanes, decays == PrefillSoftmax::kNoDecay)) return;
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i] *= i % 4 < 2 ? UnpackBf16(decays).x : UnpackBf16(decays).y;
  }

  __device__ void StartSums(float (&sums)[128]) const {
    const SharedOperand probabilities(&shared_.tiles[at_.stage].rope);
    const SharedOperand values(shared_.tiles[at_.stage].latent[half_], sizeof(Panel));
    BeginWgmma(sums);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      WarpgroupMmaTransposed(sums, probabilities + step * 32, values + step * 16 * 128, true);
    }
    CommitWgmma();
  }

  // Through a tile that is free, so that whole lines go to memory.
  __device__ void Store(const PrefillJob& job, const float (&sums)[128]) const {
    const float2 inverse_totals = shared_.inverse_totals[Quad()];
#pragma unroll
    for (int step = 0; step < 16; ++step) {
      StoreMatrices(Fragment(shared_.tiles[at_.stage].latent[half_][step / 4], step % 4),
                    PackFragment(sums + 8 * step, inverse_totals));
    }
    __syncwarp();
    const uint32_t present = __ballot_sync(kAllLanes, job.Has(FirstQuery() + Lane() % 16));
    auto* to = reinterpret_cast<uint4*>(params_.attended + job.Index(FirstQuery()) * kLatentDim);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (present >> i & 1) to[(2 * i + half_) * Half::kOctets + Lane()] = HalfAt(at_).Octet(FirstQuery() + i, Lane());
    }
    SyncAt(kHalfStored + half_, kWarpgroupThreads);
  }

  const MlaPrefillParams& params_;
  Shared& shared_;
  int half_;
  Cursor at_;
  const ListedTile* list_ = nullptr;
};

#endif

template <CacheFormat kFormat>
__global__ __launch_bounds__(kThreads, 1) void MlaPrefillKernel(const __grid_constant__ MlaPrefillParams params) {
#if WINNOW_HOPPER
  Shared& shared = SwizzledShared<Shared>();
  if (threadIdx.x < kStages) {
    Stage& stage = shared.stages[threadIdx.x];
    for (Barrier& half : stage.fetched) half.Init(kFormat == CacheFormat::kBf16 ? kWarpgroupThreads : kWarpgroupWarps);
    stage.scored.Init(kWarpgroupWarps);
    stage.weighed.Init(kWarpgroupWarps);
    for (Barrier& half : stage.summed) half.Init(kWarpgroupWarps);
  }
  AwaitPredecessor();
  if (threadIdx.x == 0) shared.jobs = params.counters->query_tiles * PrefillJob::Parts(params);
  __syncthreads();

  const int warpgroup = UniformWarp() / kWarpgroupWarps;
  if (warpgroup == 2) {
    GrowRegisters<184>();
    ScoreWarpgroup<kFormat> score_warpgroup(params, shared);
    for (int job = blockIdx.x; job < shared.jobs; job = shared.next_job) {
      score_warpgroup.Run(PrefillJob(params, job));
      if (threadIdx.x == kThreads - 1) shared.next_job = ClaimJob(*params.counters, shared.jobs);
      SyncAt(kJobWeighed, kThreads);
    }
  } else {
    ShrinkRegisters<160>();
    OutputWarpgroup<kFormat> output_warpgroup(params, shared, warpgroup);
    for (int job = blockIdx.x; job < shared.jobs; job = shared.next_job) output_warpgroup.Run(job);
  }
#endif
}

}  // namespace

void LaunchSm90MlaPrefill(Stream& stream, const MlaPrefillParams& params) {
  const auto kernel = params.op.cache.format == CacheFormat::kBf16 ? MlaPrefillKernel<CacheFormat::kBf16>
                                                                   : MlaPrefillKernel<CacheFormat::kFp8>;
  stream.Launch(kernel, {dim3(stream.gpu().multiprocessors), kThreads, kSharedBytes}, params);
}

}  // namespace winnow::cuda
