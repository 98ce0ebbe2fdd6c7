// Products of tens of rows on Hopper, with the bits that the narrow kernel gives in passes of up to kMaxExactRows. A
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

constexpr int kMultipliers = kShortJobTiles * kWarpSize;  // The threads that multiply.
constexpr int kThreads = kMultipliers + kWarpgroupThreads;

struct Params {
  BoxMap codes[ProductList::kCapacity];
  ProductList list;                           // Its blocks are runs of jobs. Only its last product may have groups.
  bool scales_pairs[ProductList::kCapacity];  // Whether the two units of a stage are scaled together.
  JobRing ring;
  int rows;  // The most in a job.
  unsigned* claimed_jobs;
};

#if WINNOW_HOPPER

constexpr int kRowWarps = 2;
constexpr int kFetchWarps = kRowWarps + 1;
constexpr int kJobSlots = 3;

struct JobHeader {
  int product;  // -1 after the last job.
  int batch;
  int group;
  int matrix;
  int rows;
  int run_units;
  BlockShare share;
  int2 corner;  // The unit and the tile at which the matrix starts in the product's map.
};

struct Job : JobHeader {
  uint32_t starts[kShortJobRows];  // Of each row's input, in chunks.
  RowEnding endings[kShortJobRows];
};

// What follows the ring's stages in shared memory. It is followed by the totals of a job's earlier splits, if any.
struct Common {
  SumTile turned[kShortJobTiles];
  Job jobs[kJobSlots];
  Handover<kMaxJobStages> stage_handover;
  Handover<kJobSlots> job_handover;
};
static_assert(sizeof(Common) <= kShortJobCommonBytes);

// A stage has its records, then its codes, then its rows.
constexpr int kTileRecordBytes = 2 * kMaxRecordBytes;
constexpr int kCodesOffset = kShortJobTiles * kTileRecordBytes;
static_assert(kCodesOffset % 1024 == 0);

__device__ std::byte* Stage(const Params& params, int slot) {
  return &SwizzledShared<std::byte>() + slot * params.ring.stage_bytes;
}

__device__ int InputsOffset(const Params& params) { return params.ring.stage_bytes - params.ring.input_bytes; }
__device__ Common& CommonOf(const Params& params) {
  return *reinterpret_cast<Common*>(Stage(params, params.ring.stages));
}

// Lists the jobs of one of the list's blocks, which have the same rows.
__device__ void ListJobs(const Params& params, int index, RingPlace& place) {
  constexpr int kLaneRows = kShortJobRows / kWarpSize;
  const ProductBlock block = FindBlock(params.list, index, /*rows_first=*/true);
  const Product& product = block.product;
  const PackedMatrix& weights = product.weights;
  const int matrix = block.MatrixIndex();
  RowEnding endings[kLaneRows];
  uint32_t starts[kLaneRows];
#pragma unroll
  for (int i = 0, at = Lane(); i < kLaneRows; ++i, at += kWarpSize) {
    endings[i].row = at < params.rows ? block.OutputRow(params.rows, at) : -1;
  }
  JobHeader header = {.product = ProductIndex(params.list, block),
                      .batch = block.batch,
                      .group = block.group,
                      .matrix = matrix,
                      .run_units = product.RunUnits(),
                      .share = ShareOf(block, kShortJobTiles * product.run_jobs)};
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    endings[i] = block.Ending(endings[i].row);
    starts[i] = block.InputRow(endings[i].row) * (product.input.row_stride / kOctet);
    header.rows += __popc(__ballot_sync(kAllLanes, endings[i].row >= 0));
  }
  // The router's matrices lie side by side, and all others one below another.
  const bool beside = weights.matrix_stride < weights.tile_stride;
  header.corner = {beside ? matrix * weights.units : 0, beside ? 0 : matrix * weights.tiles};

  Common& common = CommonOf(params);
  for (int run = 0; run < product.run_jobs; ++run, header.share.first_tile += kShortJobTiles) {
    Job& job = common.jobs[place.slot];
    if (Lane() == 0) static_cast<JobHeader&>(job) = header;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      job.starts[i * kWarpSize + Lane()] = starts[i];
      job.endings[i * kWarpSize + Lane()] = endings[i];
    }
    common.job_handover.filled[place.slot].ArriveAsWarp();
    place.Advance(kJobSlots);
    common.job_handover.emptied[place.slot].Await(place.phase ^ 1);
  }
}

// More are claimed only when there is room for them, so that the blocks end together.
__device__ void ClaimJobs(const Params& params) {
  const Product& last = params.list.entries[params.list.count - 1].product;
  // Otherwise the first weights are fetched while the kernel before this one runs.
  if (last.groups.expert != nullptr || last.input.index != nullptr || last.row_scales != nullptr) AwaitPredecessor();
  const int blocks = ListedBlocks(params.list);
  RingPlace place;
  for (int index = blockIdx.x; index < blocks;) {
    ListJobs(params, index, place);
    AwaitPredecessor();
    index = gridDim.x + Uniform(Lane() == 0 ? atomicInc(params.claimed_jobs, blocks - 1) : 0);
  }
  Common& common = CommonOf(params);
  if (Lane() == 0) common.jobs[place.slot].product = -1;
  common.job_handover.filled[place.slot].ArriveAsWarp();
}

// Calls work(job, product) for each of the block's jobs.
template <typename Work>
__device__ __forceinline__ void ForEachJob(const Params& params, Work work) {
  Common& common = CommonOf(params);
  for (RingPlace place;; place.Advance(kJobSlots)) {
    common.job_handover.filled[place.slot].Await(place.phase);
    const Job& job = common.jobs[place.slot];
    const int product = Uniform(job.product);
    if (product < 0) return;
    work(job, params.list.entries[product].product);
    common.job_handover.emptied[place.slot].ArriveAsWarp();
  }
}

// Calls fetch(stage, first unit, units, barrier) for each stage of a job, when it is free. None spans two splits.
template <typename Fetch>
__device__ __forceinline__ void FillStages(const Params& params, const Job& job, const Product& product,
                                           RingPlace& place, Fetch fetch) {
  auto& handover = CommonOf(params).stage_handover;
  const int step = Uniform(UnitsTogether(product.weights.decoder));
  const int run = Uniform(job.run_units);
  const int end = Uniform(job.share.end_unit);
  for (int first = Uniform(job.share.first_unit); first < end; first += run) {
    const int run_end = min(first + run, end);
#pragma unroll 1
    for (int unit = first; unit < run_end; unit += step, place.Advance(params.ring.stages)) {
      handover.emptied[place.slot].Await(place.phase ^ 1);
      fetch(Stage(params, place.slot), unit, min(step, run_end - unit), handover.filled[place.slot]);
      handover.filled[place.slot].ArriveAfterCopies();
    }
  }
}

// Calls body(rows rounded up to a width of the tensor cores', as a constant).
template <int kRows = kMmaRows, typename Body>
__device__ __forceinline__ void WithWidth(int rows, Body body) {
  if constexpr (kRows > 48) {
    body(std::integral_constant<int, kShortJobRows>{});
  } else {
    rows <= kRows ? body(std::integral_constant<int, kRows>{}) : WithWidth<kRows + kMmaRows>(rows, body);
  }
}

// A warp on its own runs only some 150 instructions in the time of a stage, so these two must be brief. The codes are
// one box, and two lanes copy each tile's records.
__device__ void FetchWeights(const Params& params) {
  static_assert(kShortJobTiles * 2 == kWarpSize);
  const int tile = Lane() / 2;
  const int part = Lane() % 2 * int{sizeof(uint4)};
  const int records_offset = InRegister(tile * kTileRecordBytes + part);
  RingPlace place;
  ForEachJob(params, [&](const Job& job, const Product& product) {
    const PackedMatrix& weights = product.weights;
    const BoxMap* map = &params.codes[Uniform(job.product)];
    const int2 first = {Uniform(job.corner.x), Uniform(job.corner.y + job.share.first_tile)};
    const int unit_bytes = Uniform(UnitBytes(weights.format));
    const int box_bytes = Uniform(kShortJobTiles * UnitsTogether(weights.decoder) * unit_bytes);
    const bool once = Uniform(product.groups.expert != nullptr || product.rows <= params.rows);
    const std::byte* records =
        weights.Record(job.matrix, min(job.share.first_tile + tile, weights.tiles - 1), 0) + part;
    const int record_bytes = Uniform(weights.record_bytes);
    const int record_shift = Uniform(weights.record_shift);
    const int own_bytes = InRegister(record_bytes - part);
    FillStages(params, job, product, place, [&](std::byte* stage, int unit, int units, Barrier& filled) {
      if (IsElected()) {
        filled.Expect(box_bytes);
        CopyBox(stage + kCodesOffset, map, (first.x + unit) * (unit_bytes / kCodeColumnBytes), first.y, filled, once);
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
// barrier alone orders such copies before the products.
__device__ void FetchRows(const Params& params, int warp) {
  constexpr int kAtOnce = kRowWarps * kWarpSize / kUnitChunks;
  static_assert(kAtOnce == kUnitChunks);  // So each pass has the same swizzle.
  const int first_row = (warp * kWarpSize + Lane()) / kUnitChunks;
  const int chunk = Lane() % kUnitChunks;
  const int offset = InRegister(InputsOffset(params) + first_row * sizeof(Line) + (chunk ^ first_row) * sizeof(uint4));
  RingPlace place;
  ForEachJob(params, [&](const Job& job, const Product& product) {
    const ProductBlock block = {product, 0, job.batch, job.group};
    const auto* inputs = reinterpret_cast<const uint4*>(block.Input(0, job.share.first_unit * kUnitCols)) + chunk;
    const int rows = Uniform(job.rows);
    WithWidth(rows, [&]<int kRows>(std::integral_constant<int, kRows>) {
      const uint4* next[kRows / kAtOnce];
#pragma unroll
      for (int i = 0; i < kRows / kAtOnce; ++i) next[i] = inputs + job.starts[min(first_row + i * kAtOnce, rows - 1)];
      FillStages(params, job, product, place, [&](std::byte* stage, int /*unit*/, int units, Barrier& /*filled*/) {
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

class Multiplier {
 public:
  __device__ explicit Multiplier(const Params& params) : params_(params), common_(CommonOf(params)) {}

  __device__ __forceinline__ void Run(const Job& job, const Product& product) {
    const int rows = Uniform(job.rows);
    place_ = {Uniform(place_.slot), Uniform(place_.phase)};  // The last job's stores made the compiler forget that.
    Totals totals;
    WithDecoder<Decoders::kAll>(
        product.weights, [&]<typename Format>(std::type_identity<Format>) __attribute__((always_inline)) {
          if constexpr (std::is_same_v<WeightsOf<Format>, SplitOperands>) {
            Multiply<Format, kShortJobRows>(job, product, totals);  // Their code is long, and decoding bounds them.
          } else {
            WithWidth(rows, [&]<int kRows>(std::integral_constant<int, kRows>)
                                __attribute__((always_inline)) { Multiply<Format, kRows>(job, product, totals); });
          }
        });
    Store(job, product, rows, totals);
  }

 private:
  using Totals = float4[kShortJobRows / kMmaRows];

  template <typename Format, int kRows>
  __device__ __forceinline__ void Multiply(const Job& job, const Product& product, Totals& totals) {
    constexpr int kUnits = Format::kUnitsTogether;
    const Format decoder(product.weights, job.matrix);
    const int run = Uniform(job.run_units);
    float4* const earlier =
        reinterpret_cast<float4*>(Stage(params_, params_.ring.stages) + kShortJobCommonBytes) + threadIdx.x;
    const int codes =
        InRegister(kCodesOffset + (Warp() * kUnits * decoder.Pieces() * kWarpSize + Lane()) * sizeof(uint4));
    const int records = Uniform(Warp() * kTileRecordBytes);
    const bool together = Uniform(params_.scales_pairs[job.product]);
    const int tile = min(job.share.first_tile + Warp(), product.weights.tiles - 1);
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
        common_.stage_handover.filled[place_.slot].Await(place_.phase);
        const auto decode = [&](int i) {
          const auto* words = reinterpret_cast<const uint4*>(stage + codes + i * Format::kUnitBytes);
          typename Format::Staged staged(words, stage + records + i * kMaxRecordBytes, tile, unit + i);
          staged.row = row;
          return decoder.Decode(staged);
        };
        if constexpr (kUnits == 2 && std::is_same_v<WeightsOf<Format>, ScaledOperands<1>>) {
          MultiplyAddPair(decode, units, together, inputs, sums);
        } else {
          MultiplyAdd(decode(0), inputs, sums);
          if (kUnits == 2 && units >= 2) MultiplyAdd(decode(1), inputs + kRows * int{sizeof(Line)}, sums);
        }
        common_.stage_handover.emptied[place_.slot].ArriveAsWarp();
      }
      // The total waits in shared memory. In registers it would spill, and a spill waits behind the weights.
#pragma unroll
      for (int r = 0; r < kRows / kMmaRows; ++r) {
        const bool exists = r * kMmaRows < params_.rows;
        const float4 before = exists && rest < all_units ? earlier[r * kMultipliers] : float4{};
        totals[r] = before + float4{sums[4 * r], sums[4 * r + 1], sums[4 * r + 2], sums[4 * r + 3]};
        if (exists && rest > run) earlier[r * kMultipliers] = totals[r];
      }
      if (rest <= run) break;
    }
#pragma unroll
    for (int r = kRows / kMmaRows; r < kShortJobRows / kMmaRows; ++r) totals[r] = {};
  }

  __device__ __forceinline__ void Store(const Job& job, const Product& product, int rows, const Totals& totals) {
    const int tile = Uniform(job.share.first_tile + Warp());
    if (tile >= product.weights.tiles) return;
    const auto for_each_row_tile = [&](auto store) {
#pragma unroll
      for (int r = 0; r < kShortJobRows / kMmaRows; ++r) {
        if (r * kMmaRows >= rows) break;
        store(r, totals[r]);
      }
    };
    if (product.partial_sums != nullptr) {
      const int first = job.group * params_.rows / kMmaRows;
      return for_each_row_tile([&](int r, float4 sums) {
        PartialSums(product, job.batch, tile, first + r)[job.share.part * kWarpSize] = sums;
      });
    }
    const ProductBlock block = {product, 0, job.batch, job.group};
    for_each_row_tile([&](int r, float4 sums) {
      StoreSums(block, tile, job.endings[r * kMmaRows + Lane() / 4], sums, common_.turned[Warp()]);
    });
  }

  const Params& params_;
  Common& common_;
  RingPlace place_;
};

#endif

__global__ __launch_bounds__(kThreads, 1) void ShortJobsKernel(const __grid_constant__ Params params) {
#if WINNOW_HOPPER
  Common& common = CommonOf(params);
  common.stage_handover.Init(kFetchWarps * kWarpSize, kShortJobTiles);
  common.job_handover.Init(1, kFetchWarps + kShortJobTiles);
  __syncthreads();
  const int warp = UniformWarp() - kShortJobTiles;
  if (warp < kRowWarps) AwaitPredecessor();
  if (warp >= 0) {
    ShrinkRegisters<64>();
    if (warp < kRowWarps) FetchRows(params, warp);
    if (warp == kRowWarps) FetchWeights(params);
    if (warp == kFetchWarps) ClaimJobs(params);
  } else {
    GrowRegisters<104>();
    Multiplier multiplier(params);
    ForEachJob(params, [&](const Job& job, const Product& product)
                           __attribute__((always_inline)) { multiplier.Run(job, product); });
  }
#endif
}

}  // namespace

void LaunchShortJobs(Queue& queue, const ProductKernel& kernel, const ProductList& list, unsigned* claimed_jobs) {
  Params params = {.list = list, .rows = kernel.rows, .claimed_jobs = claimed_jobs};
  std::vector<ProductSize> sizes;
  for (int i = 0; i < list.count; ++i) {
    const Product& product = list.entries[i].product;
    const PackedMatrix& weights = product.weights;
    MapCodes(params.codes[i], weights, UnitsTogether(weights.decoder), kShortJobTiles);
    params.scales_pairs[i] = product.rows > kMaxExactRows && weights.units % 2 == 0 &&
                             (weights.record_shift > 0 || weights.decoder == Decoder::kFp4);
    sizes.push_back(product.Size());
  }
  params.ring = ChooseShortJobRing(queue.gpu(), kernel, sizes);
  const int blocks = std::min(list.blocks, queue.gpu().multiprocessors);
  queue.Launch(ShortJobsKernel, {dim3(blocks), kThreads, params.ring.shared_bytes}, params);
}

}  // namespace winnow::cuda
