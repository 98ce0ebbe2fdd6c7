// GEMMs of tens of rows on Hopper, with the bits that the skinny kernel gives in passes of up to kMaxExactRows. A
// block stays on its multiprocessor and takes one job after another: 256 outputs of up to 64 rows. One warp claims jobs
// and looks their rows up, three fill a ring of stages, and sixteen each decode a tile into registers and multiply.
// Each runs ahead of the next, so the weights stream without a pause between jobs.

#include <algorithm>
#include <vector>

#include "device/cuda/kernels/common/pipeline.cuh"
#include "device/cuda/kernels/gemm/common.cuh"
#include "device/cuda/kernels/gemm/wgmma_operands.cuh"
#include "device/cuda/tma_descriptor.h"

namespace winnow::cuda {
namespace {

constexpr int kConsumerThreads = kSmallMTiles * kWarpSize;  // The threads that multiply.
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

struct Params {
  TmaDescriptor codes[GemmList::kCapacity];
  GemmList list;                           // Its blocks are runs of jobs. Only its last GEMM may have groups.
  bool scales_pairs[GemmList::kCapacity];  // Whether the two units of a stage are scaled together.
  JobRing ring;
  int rows;  // The most in a job.
  unsigned* claimed_jobs;
};

#if WINNOW_HOPPER

constexpr int kRowWarps = 2;
constexpr int kFetchWarps = kRowWarps + 1;
constexpr int kJobSlots = 3;

struct JobHeader {
  int gemm;  // -1 after the last job.
  int batch;
  int group;
  int matrix;
  int rows;
  int run_units;
  BlockShare share;
  int2 corner;  // The unit and the tile at which the matrix starts in the GEMM's map.
};

struct Job : JobHeader {
  uint32_t starts[kSmallMRows];  // Of each row's input, in chunks.
  EpilogueRow epilogue_rows[kSmallMRows];
};

// What follows the ring's stages in shared memory. It is followed by the totals of a job's earlier splits, if any.
struct Common {
  SumTile turned[kSmallMTiles];
  Job jobs[kJobSlots];
  PipelineBarriers<kMaxJobStages> stage_barriers;
  PipelineBarriers<kJobSlots> job_barriers;
};
static_assert(sizeof(Common) <= kSmallMCommonBytes);

// A stage has its records, then its codes, then its rows.
constexpr int kTileRecordBytes = 2 * kMaxRecordBytes;
constexpr int kCodesOffset = kSmallMTiles * kTileRecordBytes;
static_assert(kCodesOffset % 1024 == 0);

__device__ std::byte* Stage(const Params& params, int slot) {
  return &SwizzledShared<std::byte>() + slot * params.ring.stage_bytes;
}

__device__ int InputsOffset(const Params& params) { return params.ring.stage_bytes - params.ring.input_bytes; }
__device__ Common& CommonOf(const Params& params) {
  return *reinterpret_cast<Common*>(Stage(params, params.ring.stages));
}

// Lists the jobs of one of the list's blocks, which have the same rows.
__device__ void ListJobs(const Params& params, int index, PipelineState& place) {
  constexpr int kLaneRows = kSmallMRows / kWarpSize;
  const GemmBlock block = FindBlock(params.list, index, /*rows_first=*/true);
  const Gemm& gemm = block.gemm;
  const PackedMatrix& weights = gemm.weights;
  const int matrix = block.MatrixIndex();
  EpilogueRow epilogue_rows[kLaneRows];
  uint32_t starts[kLaneRows];
#pragma unroll
  for (int i = 0, at = Lane(); i < kLaneRows; ++i, at += kWarpSize) {
    epilogue_rows[i].row = at < params.rows ? block.OutputRow(params.rows, at) : -1;
  }
  JobHeader header = {.gemm = GemmIndex(params.list, block),
                      .batch = block.batch,
                      .group = block.group,
                      .matrix = matrix,
                      .run_units = gemm.RunUnits(),
                      .share = ShareOf(block, kSmallMTiles * gemm.run_jobs)};
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    epilogue_rows[i] = block.Ending(epilogue_rows[i].row);
    starts[i] = block.InputRow(epilogue_rows[i].row) * (gemm.input.row_stride / kOctet);
    header.rows += __popc(__ballot_sync(kAllLanes, epilogue_rows[i].row >= 0));
  }
  // The router's matrices lie side by side, and all others one below another.
  const bool beside = weights.matrix_stride < weights.tile_stride;
  header.corner = {beside ? matrix * weights.units : 0, beside ? 0 : matrix * weights.tiles};

  Common& common = CommonOf(params);
  for (int run = 0; run < gemm.run_jobs; ++run, header.share.first_tile += kSmallMTiles) {
    Job& job = common.jobs[place.slot];
    if (Lane() == 0) static_cast<JobHeader&>(job) = header;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      job.starts[i * kWarpSize + Lane()] = starts[i];
      job.epilogue_rows[i * kWarpSize + Lane()] = epilogue_rows[i];
    }
    common.job_barriers.filled[place.slot].ArriveAsWarp();
    place.Advance(kJobSlots);
    common.job_barriers.emptied[place.slot].Await(place.phase ^ 1);
  }
}

// More are claimed only when there is room for them, so that the blocks end together.
__device__ void ClaimJobs(const Params& params) {
  const Gemm& last = params.list.entries[params.list.count - 1].gemm;
  // Otherwise the first weights are fetched while the kernel before this one runs.
  if (last.groups.expert != nullptr || last.input.index != nullptr || last.row_scales != nullptr) AwaitPredecessor();
  const int blocks = ListedBlocks(params.list);
  PipelineState place;
  for (int index = blockIdx.x; index < blocks;) {
    ListJobs(params, index, place);
    AwaitPredecessor();
    index = gridDim.x + Uniform(Lane() == 0 ? atomicInc(params.claimed_jobs, blocks - 1) : 0);
  }
  Common& common = CommonOf(params);
  if (Lane() == 0) common.jobs[place.slot].gemm = -1;
  common.job_barriers.filled[place.slot].ArriveAsWarp();
}

// Calls work(job, gemm) for each of the block's jobs.
template <typename Work>
__device__ __forceinline__ void ForEachJob(const Params& params, Work work) {
  Common& common = CommonOf(params);
  for (PipelineState place;; place.Advance(kJobSlots)) {
    common.job_barriers.filled[place.slot].Await(place.phase);
    const Job& job = common.jobs[place.slot];
    const int gemm = Uniform(job.gemm);
    if (gemm < 0) return;
    work(job, params.list.entries[gemm].gemm);
    common.job_barriers.emptied[place.slot].ArriveAsWarp();
  }
}

// Calls fetch(stage, first unit, units, barrier) for each stage of a job, when it is free. None spans two splits.
template <typename Fetch>
__device__ __forceinline__ void FillStages(const Params& params, const Job& job, const Gemm& gemm, PipelineState& place,
                                           Fetch fetch) {
  auto& barriers = CommonOf(params).stage_barriers;
  const int step = Uniform(UnitsTogether(gemm.weights.dequantizer));
  const int run = Uniform(job.run_units);
  const int end = Uniform(job.share.end_unit);
  for (int first = Uniform(job.share.first_unit); first < end; first += run) {
    const int run_end = min(first + run, end);
#pragma unroll 1
    for (int unit = first; unit < run_end; unit += step, place.Advance(params.ring.stages)) {
      barriers.emptied[place.slot].Await(place.phase ^ 1);
      fetch(Stage(params, place.slot), unit, min(step, run_end - unit), barriers.filled[place.slot]);
      barriers.filled[place.slot].ArriveAfterCopies();
    }
  }
}

// Calls body(rows rounded up to a width of the tensor cores', as a constant).
template <int kRows = kMmaRows, typename Body>
__device__ __forceinline__ void WithWidth(int rows, Body body) {
  if constexpr (kRows > 48) {
    body(std::integral_constant<int, kSmallMRows>{});
  } else {
    rows <= kRows ? body(std::integral_constant<int, kRows>{}) : WithWidth<kRows + kMmaRows>(rows, body);
  }
}

// A warp on its own runs only some 150 instructions in the time of a stage, so these two must be brief. The codes are
// one box, and two lanes copy each tile's records.
__device__ void FetchWeights(const Params& params) {
  static_assert(kSmallMTiles * 2 == kWarpSize);
  const int tile = Lane() / 2;
  const int part = Lane() % 2 * int{sizeof(uint4)};
  const int records_offset = InRegister(tile * kTileRecordBytes + part);
  PipelineState place;
  ForEachJob(params, [&](const Job& job, const Gemm& gemm) {
    const PackedMatrix& weights = gemm.weights;
    const TmaDescriptor* map = &params.codes[Uniform(job.gemm)];
    const int2 first = {Uniform(job.corner.x), Uniform(job.corner.y + job.share.first_tile)};
    const int unit_bytes = Uniform(UnitBytes(weights.format));
    const int box_bytes = Uniform(kSmallMTiles * UnitsTogether(weights.dequantizer) * unit_bytes);
    const bool once = Uniform(gemm.groups.expert != nullptr || gemm.rows <= params.rows);
    const std::byte* records =
        weights.Record(job.matrix, min(job.share.first_tile + tile, weights.tiles - 1), 0) + part;
    const int record_bytes = Uniform(weights.record_bytes);
    const int record_shift = Uniform(weights.record_shift);
    const int own_bytes = InRegister(record_bytes - part);
    FillStages(params, job, gemm, place, [&](std::byte* stage, int unit, int units, Barrier& filled) {
      if (IsElected()) {
        filled.Expect(box_bytes);
        TmaLoad(stage + kCodesOffset, map, (first.x + unit) * (unit_bytes / kCodeColumnBytes), first.y, filled, once);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto* to = reinterpret_cast<uint4*>(stage + records_offset + i * kMaxRecordBytes);
        const auto* from = reinterpret_cast<const uint4*>(
            records + static_cast<unsigned>(((unit + i) >> record_shift) * record_bytes));
        const bool is_fp8 = own_bytes == sizeof(Fp8Record);
        if (i == 0) CopyAsyncIf(is_fp8, reinterpret_cast<uint2*>(to), reinterpret_cast<const uint2*>(from));
#pragma unroll
        for (int at = 0; at < kMaxRecordBytes / 16; at += 2) {
          CopyAsyncIf(i < units && own_bytes >= (at + 1) * 16, to + at, from + at);
        }
      }
    });
  });
}

// Eight lanes to a row. Past the job's last row they copy that one again, and those sums go unused. As in CUTLASS, the
// barrier alone orders such copies before the MMAs.
__device__ void FetchRows(const Params& params, int warp) {
  constexpr int kAtOnce = kRowWarps * kWarpSize / kUnitChunks;
  static_assert(kAtOnce == kUnitChunks);  // So each pass has the same swizzle.
  const int first_row = (warp * kWarpSize + Lane()) / kUnitChunks;
  const int chunk = Lane() % kUnitChunks;
  const int offset = InRegister(InputsOffset(params) + first_row * sizeof(Line) + (chunk ^ first_row) * sizeof(uint4));
  PipelineState place;
  ForEachJob(params, [&](const Job& job, const Gemm& gemm) {
    const GemmBlock block = {gemm, 0, job.batch, job.group};
    const auto* inputs = reinterpret_cast<const uint4*>(block.Input(0, job.share.first_unit * kUnitCols)) + chunk;
    const int rows = Uniform(job.rows);
    WithWidth(rows, [&]<int kRows>(std::integral_constant<int, kRows>) {
      const uint4* next[kRows / kAtOnce];
#pragma unroll
      for (int i = 0; i < kRows / kAtOnce; ++i) next[i] = inputs + job.starts[min(first_row + i * kAtOnce, rows - 1)];
      FillStages(params, job, gemm, place, [&](std::byte* stage, int /*unit*/, int units, Barrier& /*filled*/) {
        auto* const lines = reinterpret_cast<Line*>(stage + offset);
#pragma unroll
        for (int i = 0; i < kRows / kAtOnce; ++i) {
          CopyAsyncIf(true, lines[i * kAtOnce], next[i]);
          CopyAsyncIf(units > 1, lines[kRows + i * kAtOnce], next[i] + kUnitChunks);
          next[i] += units * kUnitChunks;
        }
      });
    });
  });
}

class Consumer {
 public:
  __device__ explicit Consumer(const Params& params) : params_(params), common_(CommonOf(params)) {}

  __device__ __forceinline__ void Run(const Job& job, const Gemm& gemm) {
    const int rows = Uniform(job.rows);
    place_ = {Uniform(place_.slot), Uniform(place_.phase)};  // The last job's stores made the compiler forget that.
    Totals totals;
    WithDequantizer<Dequantizers::kAll>(
        gemm.weights, [&]<typename Format>(std::type_identity<Format>) __attribute__((always_inline)) {
          if constexpr (std::is_same_v<WeightsOf<Format>, SplitOperands>) {
            Multiply<Format, kSmallMRows>(job, gemm, totals);  // Their code is long, and decoding bounds them.
          } else {
            WithWidth(rows, [&]<int kRows>(std::integral_constant<int, kRows>)
                                __attribute__((always_inline)) { Multiply<Format, kRows>(job, gemm, totals); });
          }
        });
    Store(job, gemm, rows, totals);
  }

 private:
  using Totals = float4[kSmallMRows / kMmaRows];

  template <typename Format, int kRows>
  __device__ __forceinline__ void Multiply(const Job& job, const Gemm& gemm, Totals& totals) {
    constexpr int kUnits = Format::kUnitsTogether;
    const Format dequantizer(gemm.weights, job.matrix);
    const int run = Uniform(job.run_units);
    float4* const earlier =
        reinterpret_cast<float4*>(Stage(params_, params_.ring.stages) + kSmallMCommonBytes) + threadIdx.x;
    const int codes =
        InRegister(kCodesOffset + (Warp() * kUnits * dequantizer.Pieces() * kWarpSize + Lane()) * sizeof(uint4));
    const int records = Uniform(Warp() * kTileRecordBytes);
    const bool together = Uniform(params_.scales_pairs[job.gemm]);
    const int tile = min(job.share.first_tile + Warp(), gemm.weights.tiles - 1);
    const int row = InRegister(Lane() / 4);
    const SharedOperand first_inputs(Stage(params_, 0) + InputsOffset(params_));
    const int all_units = Uniform(job.share.end_unit - job.share.first_unit);
    for (int rest = all_units;; rest -= run) {
      float sums[kRows / 2] = {};
#pragma unroll 1
      for (int units = min(rest, run), unit = job.share.end_unit - rest; units > 0;
           units -= kUnits, unit += kUnits, place_.Advance(params_.ring.stages)) {
        const std::byte* stage = Stage(params_, place_.slot);
        const SharedOperand inputs = first_inputs + place_.slot * (params_.ring.stage_bytes >> 4) * 16;
        common_.stage_barriers.filled[place_.slot].Await(place_.phase);
        const auto decode = [&](int i) {
          const auto* words = reinterpret_cast<const uint4*>(stage + codes + i * Format::kUnitBytes);
          typename Format::Staged staged(words, stage + records + i * kMaxRecordBytes, tile, unit + i);
          staged.row = row;
          return dequantizer.Decode(staged);
        };
        if constexpr (kUnits == 2 && std::is_same_v<WeightsOf<Format>, ScaledOperands<1>>) {
          MultiplyAddPair(decode, units, together, inputs, sums);
        } else {
          MultiplyAdd(decode(0), inputs, sums);
          if (kUnits == 2 && units >= 2) MultiplyAdd(decode(1), inputs + kRows * int{sizeof(Line)}, sums);
        }
        common_.stage_barriers.emptied[place_.slot].ArriveAsWarp();
      }
      // The total waits in shared memory. In registers it would spill, and a spill waits behind the weights.
#pragma unroll
      for (int r = 0; r < kRows / kMmaRows; ++r) {
        const bool exists = r * kMmaRows < params_.rows;
        const float4 before = exists && rest < all_units ? earlier[r * kConsumerThreads] : float4{};
        totals[r] = before + float4{sums[4 * r], sums[4 * r + 1], sums[4 * r + 2], sums[4 * r + 3]};
        if (exists && rest > run) earlier[r * kConsumerThreads] = totals[r];
      }
      if (rest <= run) break;
    }
#pragma unroll
    for (int r = kRows / kMmaRows; r < kSmallMRows / kMmaRows; ++r) totals[r] = {};
  }

  __device__ __forceinline__ void Store(const Job& job, const Gemm& gemm, int rows, const Totals& totals) {
    const int tile = Uniform(job.share.first_tile + Warp());
    if (tile >= gemm.weights.tiles) return;
    const auto for_each_row_tile = [&](auto store) {
#pragma unroll
      for (int r = 0; r < kSmallMRows / kMmaRows; ++r) {
        if (r * kMmaRows >= rows) break;
        store(r, totals[r]);
      }
    };
    if (gemm.partial_sums != nullptr) {
      const int first = job.group * params_.rows / kMmaRows;
      return for_each_row_tile([&](int r, float4 sums) {
        PartialSums(gemm, job.batch, tile, first + r)[job.share.part * kWarpSize] = sums;
      });
    }
    const GemmBlock block = {gemm, 0, job.batch, job.group};
    for_each_row_tile([&](int r, float4 sums) {
      StoreSums(block, tile, job.epilogue_rows[r * kMmaRows + Lane() / 4], sums, common_.turned[Warp()]);
    });
  }

  const Params& params_;
  Common& common_;
  PipelineState place_;
};

#endif

__global__ __launch_bounds__(kThreads, 1) void SmallMGemmKernel(const __grid_constant__ Params params) {
#if WINNOW_HOPPER
  Common& common = CommonOf(params);
  common.stage_barriers.Init(kFetchWarps * kWarpSize, kSmallMTiles);
  common.job_barriers.Init(1, kFetchWarps + kSmallMTiles);
  __syncthreads();
  const int warp = UniformWarp() - kSmallMTiles;
  if (warp < kRowWarps) AwaitPredecessor();
  if (warp >= 0) {
    ShrinkRegisters<64>();
    if (warp < kRowWarps) FetchRows(params, warp);
    if (warp == kRowWarps) FetchWeights(params);
    if (warp == kFetchWarps) ClaimJobs(params);
  } else {
    GrowRegisters<104>();
    Consumer consumer(params);
    ForEachJob(params,
               [&](const Job& job, const Gemm& gemm) __attribute__((always_inline)) { consumer.Run(job, gemm); });
  }
#endif
}

}  // namespace

void LaunchSmallMGemms(Stream& stream, const GemmKernel& kernel, const GemmList& list, unsigned* claimed_jobs) {
  Params params = {.list = list, .rows = kernel.rows, .claimed_jobs = claimed_jobs};
  std::vector<GemmSize> sizes;
  for (int i = 0; i < list.count; ++i) {
    const Gemm& gemm = list.entries[i].gemm;
    const PackedMatrix& weights = gemm.weights;
    DescribeCodes(params.codes[i], weights, UnitsTogether(weights.dequantizer), kSmallMTiles);
    params.scales_pairs[i] = gemm.rows > kMaxExactRows && weights.units % 2 == 0 &&
                             (weights.record_shift > 0 || weights.dequantizer == Dequantizer::kFp4);
    sizes.push_back(gemm.Size());
  }
  params.ring = ChooseSmallMRing(stream.gpu(), kernel, sizes);
  const int blocks = std::min(list.blocks, stream.gpu().multiprocessors);
  stream.Launch(SmallMGemmKernel, {dim3(blocks), kThreads, params.ring.shared_bytes}, params);
}

}  // namespace winnow::cuda
