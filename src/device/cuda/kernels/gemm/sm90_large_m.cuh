#pragma once

#include "device/cuda/kernels/common/pipeline.cuh"
#include "device/cuda/kernels/gemm/common.cuh"
#include "device/cuda/tma_descriptor.h"

// GEMMs of hundreds of rows, on Hopper. A block stays on its multiprocessor and claims one job after another: 128
// outputs of up to 288 rows. One warpgroup fetches rows and codes into a ring of stages, a unit of columns in each, and
// runs ahead into the next job. The other two each multiply the rows by four tiles, in a mainloop that a kernel brings.
namespace winnow::cuda::large_m {

inline constexpr int kConsumerThreads = kLargeMTiles * kWarpSize;  // The threads that multiply.
inline constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

struct Params {
  TmaDescriptor maps[GemmList::kCapacity];
  bool boxed[GemmList::kCapacity];  // Whether its rows come through the map, or are gathered.
  GemmList list;                    // Its blocks are the jobs. Only its last GEMM may have groups.
  JobRing ring;
  int rows;      // The most in a job.
  int run_jobs;  // That are claimed together. They have the same rows.
  unsigned* claimed_runs;
};

#if WINNOW_HOPPER

inline constexpr int kLaunchRegisters = 168;  // Of each thread, before the warpgroups trade them.
inline constexpr int kGatherStep = 32;        // In rows.
inline constexpr int kSubtileRows = 32;       // That the epilogue takes at a time.

__device__ inline int Warpgroup() { return Warp() / kWarpgroupWarps; }
__device__ inline void SyncWarpgroup() { SyncAt(1 + Warpgroup(), kWarpgroupThreads); }

struct JobHeader {
  int gemm;  // -1 after the last job.
  int batch;
  int matrix;
  int first_tile;
  int rows;
};

struct Job {
  alignas(16) float scales[kLargeMRows];
  int output_rows[kLargeMRows];
  JobHeader header;
};

// What follows the ring's stages in shared memory.
struct Common {
  Line subtiles[2][2][kSubtileRows];  // Two for each multiplying warpgroup.
  Job jobs[2];
  int input_rows[kLargeMRows];
  PipelineBarriers<kMaxJobStages> stage_barriers;
  PipelineBarriers<2> job_barriers;
  int claimed;
};
static_assert(sizeof(Common) <= kLargeMCommonBytes);

class SharedMemory {
 public:
  __device__ explicit SharedMemory(const Params& params) : params_(params) {}

  __device__ std::byte* Stage(int stage) const {
    return &SwizzledShared<std::byte>() + stage * params_.ring.stage_bytes;
  }

  __device__ Line* Inputs(int stage) const { return reinterpret_cast<Line*>(Stage(stage)); }

  __device__ int CodesOffset(int tile) const { return params_.ring.input_bytes + tile * params_.ring.code_bytes; }

  __device__ Common& common() const { return *reinterpret_cast<Common*>(Stage(params_.ring.stages)); }

  __device__ std::byte* Record(int stage, int tile) const {
    return Stage(params_.ring.stages) + kLargeMCommonBytes + (stage * kLargeMTiles + tile) * kMaxRecordBytes;
  }

 private:
  const Params& params_;
};

class Producer {
 public:
  __device__ explicit Producer(const Params& params) : params_(params), shared_(params), common_(shared_.common()) {}

  __device__ __forceinline__ void Run() {
    runs_ = ListedBlocks(params_.list) / params_.run_jobs;
    for (int run = blockIdx.x; run < runs_; run = common_.claimed) {
      FetchRun(FindBlock(params_.list, run * params_.run_jobs, /*rows_first=*/false));
      SyncWarpgroup();
    }
    Publish({.gemm = -1}, {});
  }

 private:
  static constexpr int kTileThreads = kWarpgroupThreads / kLargeMTiles;
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kUnitChunks;
  static constexpr int kThreadRows = CeilDiv(kLargeMRows, kWarpgroupThreads);

  // Where a job's rows come from.
  enum class Source : uint8_t { kBoxes, kGathered, kResident };

  __device__ static int Thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }

  __device__ void Publish(const JobHeader& header, const EpilogueRow (&epilogue_rows)[kThreadRows]) {
    common_.job_barriers.emptied[job_.slot].Await(job_.phase ^ 1);
    Job& job = common_.jobs[job_.slot];
    if (Thread() == 0) job.header = header;
#pragma unroll
    for (int i = 0, at = Thread(); i < kThreadRows; ++i, at += kWarpgroupThreads) {
      if (at >= kLargeMRows) continue;
      job.output_rows[at] = epilogue_rows[i].row;
      job.scales[at] = epilogue_rows[i].scale;
    }
    common_.job_barriers.filled[job_.slot].Arrive();
    job_.Advance(2);
  }

  // Fills in `input_rows` too, and returns how many there are.
  __device__ int ListRows(const GemmBlock& block, EpilogueRow (&epilogue_rows)[kThreadRows]) {
#pragma unroll
    for (int i = 0, at = Thread(); i < kThreadRows; ++i, at += kWarpgroupThreads) {
      epilogue_rows[i] = {at < params_.rows ? block.OutputRow(params_.rows, at) : -1, 1};
    }
    int rows = 0;
#pragma unroll
    for (int i = 0, at = Thread(); i < kThreadRows; ++i, at += kWarpgroupThreads) {
      const int input = block.InputRow(epilogue_rows[i].row);
      if (at < kLargeMRows) common_.input_rows[at] = input;
      epilogue_rows[i] = block.Ending(epilogue_rows[i].row);
      rows += CountAt(1 + Warpgroup(), kWarpgroupThreads, input >= 0);
    }
    return rows;
  }

  __device__ __forceinline__ void FetchRun(const GemmBlock& block) {
    const Gemm& gemm = block.gemm;
    EpilogueRow epilogue_rows[kThreadRows];
    JobHeader job = {GemmIndex(params_.list, block), block.batch, block.MatrixIndex(), block.tile_block * kLargeMTiles,
                     ListRows(block, epilogue_rows)};
    for (int i = 0; i < params_.run_jobs; ++i, job.first_tile += kLargeMTiles) {
      Publish(job, epilogue_rows);
      const bool claims = i == params_.run_jobs - 1;
      if (i > 0 && gemm.weights.units == params_.ring.stages) {
        Fetch<Source::kResident>(block, job, claims);
      } else if (params_.boxed[job.gemm]) {
        Fetch<Source::kBoxes>(block, job, claims);
      } else {
        Fetch<Source::kGathered>(block, job, claims);
      }
    }
  }

  template <Source kSource>
  __device__ __forceinline__ void Fetch(const GemmBlock& block, const JobHeader& job, bool claims) {
    const Gemm& gemm = block.gemm;
    const PackedMatrix& weights = gemm.weights;
    const int tile = Thread() / kTileThreads;
    const int part = Thread() % kTileThreads;
    const int source_tile = min(job.first_tile + tile, weights.tiles - 1);  // The sums of repeats go unused.
    const auto* codes = reinterpret_cast<const uint4*>(weights.Codes(job.matrix, source_tile, 0)) + part;
    const std::byte* records = weights.Record(job.matrix, source_tile, 0) + part * sizeof(uint2);
    const int unit_chunks = InRegister(UnitBytes(weights.format) / sizeof(uint4));
    const int units = InRegister(weights.units);
    const int record_bytes = InRegister(weights.record_bytes);
    const int record_shift = InRegister(weights.record_shift);
    const int staged_codes = InRegister(shared_.CodesOffset(tile) + part * sizeof(uint4));

    const int first_row = Thread() / kUnitChunks;
    const int chunk = Thread() % kUnitChunks;
    const auto* inputs = reinterpret_cast<const uint4*>(block.Input(0, 0)) + chunk;
    uint32_t row_starts[kLargeMRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kLargeMRows / kRowsAtOnce; ++i) {
      // Past the last row, that one again.
      const int row = common_.input_rows[min(first_row + i * kRowsAtOnce, job.rows - 1)];
      row_starts[i] = row * (gemm.input.row_stride / kOctet);
    }

    // The next run is claimed as late as hides the wait for it, so that the blocks end together.
    const int claim_at = InRegister(Thread() == 0 && claims ? max(units - 4, 0) : -1);
    unsigned claimed = 0;
#pragma unroll 1
    for (int unit = 0; unit < units; ++unit, codes += unit_chunks, inputs += kUnitChunks) {
      if (unit == claim_at) claimed = atomicInc(params_.claimed_runs, runs_ - 1);
      Barrier& filled = common_.stage_barriers.filled[stage_.slot];
      common_.stage_barriers.emptied[stage_.slot].Await(stage_.phase ^ 1);

      if (kSource == Source::kBoxes && Thread() == 0) {
        filled.Expect(params_.rows * sizeof(Line));
        TmaLoad(shared_.Inputs(stage_.slot), &params_.maps[job.gemm],
                job.batch * gemm.input.batch_stride + unit * kUnitCols, block.group * params_.rows, filled);
      }
      std::byte* const stage = shared_.Stage(stage_.slot);
#pragma unroll
      for (int i = 0; i < UnitBytes(WeightFormat::kBf16) / sizeof(uint4); i += kTileThreads) {
        if (i % 64 == 0 && i >= unit_chunks) break;
        CopyAsyncIf(i != 32 && i != 48 || i < unit_chunks, reinterpret_cast<uint4*>(stage + staged_codes) + i,
                    codes + i);
      }
      CopyAsyncIf(
          part * int{sizeof(uint2)} < record_bytes, reinterpret_cast<uint2*>(shared_.Record(stage_.slot, tile)) + part,
          reinterpret_cast<const uint2*>(records + static_cast<unsigned>((unit >> record_shift) * record_bytes)));
      if (kSource == Source::kGathered) {
        uint4* line = &Swizzled(shared_.Inputs(stage_.slot), first_row, chunk);
#pragma unroll
        for (int i = 0; i < kLargeMRows / kRowsAtOnce; ++i) {
          if (i > 0 && i * kRowsAtOnce % kGatherStep == 0 && i * kRowsAtOnce >= job.rows) break;
          CopyAsync(line + i * kWarpgroupThreads, inputs + row_starts[i]);
        }
      }
      filled.ArriveAfterCopies();  // As in CUTLASS, the barrier alone orders them before the MMAs.
      stage_.Advance(params_.ring.stages);
    }
    if (claim_at >= 0) common_.claimed = gridDim.x + claimed;
  }

  const Params& params_;
  SharedMemory shared_;
  Common& common_;
  PipelineState stage_;
  PipelineState job_;
  int runs_ = 0;
};

using Sums = float[kLargeMRows / 2];

class Consumer {
 public:
  __device__ explicit Consumer(const Params& params) : params_(params), common_(SharedMemory(params).common()) {}

  __device__ __forceinline__ void Run(auto mainloop) {
    Sums sums = {};
    for (PipelineState place;; place.Advance(2)) {
      common_.job_barriers.filled[place.slot].Await(place.phase);
      const Job& job = common_.jobs[place.slot];
      const JobHeader header = {Uniform(job.header.gemm), job.header.batch, job.header.matrix, job.header.first_tile,
                                Uniform(job.header.rows)};
      if (header.gemm < 0) return;
      const Gemm& gemm = params_.list.entries[header.gemm].gemm;
      mainloop.Run(gemm.weights, header, sums);
      if (gemm.row_scales != nullptr) ScaleRows(job, sums);
      switch (gemm.output.epilogue) {
        case Epilogue::kFloat:
          StoreFloats(gemm, header, job.output_rows, sums);
          break;
        case Epilogue::kBf16:
          StoreSubtiles<Epilogue::kBf16>(gemm, header, job.output_rows, sums);
          break;
        case Epilogue::kGated:
          StoreSubtiles<Epilogue::kGated>(gemm, header, job.output_rows, sums);
          break;
        case Epilogue::kHidden:
          StoreSubtiles<Epilogue::kHidden>(gemm, header, job.output_rows, sums);
          break;
      }
      common_.job_barriers.emptied[place.slot].ArriveAsWarp();
    }
  }

 private:
  __device__ static void ScaleRows(const Job& job, Sums& sums) {
#pragma unroll
    for (int i = 0; i < kLargeMRows / kMmaRows; ++i) {
      const float2 scales = reinterpret_cast<const float2*>(job.scales)[i * 4 + Lane() % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[4 * i + j] *= j % 2 == 0 ? scales.x : scales.y;
    }
  }

  __device__ static void StoreFloats(const Gemm& gemm, const JobHeader& job, const int* output_rows, const Sums& sums) {
    const int output = (job.first_tile + Warp()) * kTileRows + Lane() / 4;
    float* const first = static_cast<float*>(gemm.output.values) + job.batch * gemm.output.batch_stride + output;
#pragma unroll
    for (int i = 0; i < kLargeMRows / kMmaRows; ++i) {
      const int2 rows = reinterpret_cast<const int2*>(output_rows)[i * 4 + Lane() % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = j % 2 == 0 ? rows.x : rows.y;
        if (row < 0 || output + j / 2 * 8 >= gemm.weights.rows) continue;
        first[int64_t{row} * gemm.output.row_stride + j / 2 * 8] = sums[4 * i + j];
      }
    }
  }

  // Turns the warpgroup's sums in shared memory as BF16, a subtile of rows at a time, so as to store whole lines.
  template <Epilogue kEpilogue>
  __device__ void StoreSubtiles(const Gemm& gemm, const JobHeader& job, const int* output_rows, const Sums& sums) {
    constexpr int kTileChunks = kEpilogue == Epilogue::kGated ? 1 : 2;
    constexpr int kChunks = 4 * kTileChunks;
    const GemmOutput& out = gemm.output;
    const int thread = static_cast<int>(threadIdx.x % kWarpgroupThreads);
    const int first_tile = job.first_tile + Warpgroup() * 4;
    if (first_tile >= gemm.weights.tiles) return;
    if (kEpilogue == Epilogue::kHidden && out.add) {
      for (int i = thread; i < job.rows; i += kWarpgroupThreads) {
        PrefetchToL2(out.hidden.residual + int64_t{output_rows[i]} * out.hidden.normed.width + first_tile * kTileRows);
      }
    }
    const int chunk = thread % kChunks;
    const bool chunk_exists = first_tile + chunk / kTileChunks < gemm.weights.tiles;
    Bf16* const first =
        static_cast<Bf16*>(out.values) + job.batch * out.batch_stride + (first_tile * kTileChunks + chunk) * kOctet;

#pragma unroll
    for (int start = 0; start < kLargeMRows; start += kSubtileRows) {
      if (start >= job.rows) break;
      Line* subtile = common_.subtiles[Warpgroup()][subtiles_++ % 2];
      int rows[kTileChunks];
#pragma unroll
      for (int i = 0; i < kTileChunks; ++i) rows[i] = output_rows[start + (i * kWarpgroupThreads + thread) / kChunks];
      uint32_t pairs[4 * kTileChunks];
#pragma unroll
      for (int i = 0; i < kSubtileRows / kMmaRows; ++i) {
        const float* four = &sums[start / 2 + 4 * i];
        if constexpr (kEpilogue == Epilogue::kGated) {
          pairs[i] = PackBf16(Swiglu(four[0], four[2], out.limit), Swiglu(four[1], four[3], out.limit));
        } else {
          pairs[i] = PackBf16(four[0], four[1]);
          pairs[4 + i] = PackBf16(four[2], four[3]);
        }
      }
#pragma unroll
      for (int i = 0; i < kTileChunks; ++i) {
        StoreMatricesTransposed(&Swizzled(subtile, Lane(), Warp() % 4 * kTileChunks + i),
                                {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]});
      }
      SyncWarpgroup();
      if constexpr (kEpilogue == Epilogue::kHidden) {
        StoreHiddenSubtile(out, subtile, output_rows + start, first_tile * kTileRows);
      } else {
#pragma unroll
        for (int i = 0; i < kTileChunks; ++i) {
          const int at = (i * kWarpgroupThreads + thread) / kChunks;
          const int row = rows[i];
          const uint4 values = Swizzled(subtile, at, chunk);
          if (row >= 0 && chunk_exists) *reinterpret_cast<uint4*>(first + int64_t{row} * out.row_stride) = values;
        }
      }
    }
  }

  __device__ static void StoreHiddenSubtile(const GemmOutput& out, Line* subtile, const int* output_rows,
                                            int first_col) {
    constexpr int kRowThreads = 2 * kUnitChunks;
    constexpr int kSteps = kSubtileRows * kRowThreads / kWarpgroupThreads;
    const int part = static_cast<int>(threadIdx.x % kRowThreads);
    const int col = first_col + 4 * part;
    int rows[kSteps];
    float4 values[kSteps];
    // All of the residual's loads come before the first store, which they could not pass.
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int at = static_cast<int>(i * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads) / kRowThreads;
      rows[i] = output_rows[at];
      const Bf16* residual = out.hidden.residual + int64_t{rows[i]} * out.hidden.normed.width + col;
      values[i] = Load4(reinterpret_cast<const Bf16*>(&Swizzled(subtile, at, part / 2)) + part % 2 * 4) +
                  UnpackBf16(out.add && rows[i] >= 0 ? *reinterpret_cast<const uint2*>(residual) : uint2{});
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) HiddenStore(out.hidden, out.norm, /*add=*/false, rows[i], col).Replace(values[i]);
  }

  const Params& params_;
  Common& common_;
  unsigned subtiles_ = 0;
};

template <typename Mainloop>
__device__ __forceinline__ void RunBlock(const Params& params) {
  Common& common = SharedMemory(params).common();
  common.stage_barriers.Init(kWarpgroupThreads, kLargeMTiles);
  common.job_barriers.Init(kWarpgroupThreads, kLargeMTiles);
  __syncthreads();
  AwaitPredecessor();
  if (UniformWarp() >= kLargeMTiles) {
    ShrinkRegisters<3 * kLaunchRegisters - 2 * Mainloop::kRegisters>();
    Producer(params).Run();
  } else {
    GrowRegisters<Mainloop::kRegisters>();
    Consumer(params).Run(Mainloop(params));
  }
}

#endif

void LaunchFp8(Stream& stream, const Grid& grid, const Params& params);

}  // namespace winnow::cuda::large_m
