// The CPU's GEMM on the CPU's panels, operation for operation, so that no bit shows which side computed an expert. See
// cpu/gemm_kernels.cc. A block takes a panel. Half a warp takes a split of its columns, and each thread four outputs.

#include <algorithm>
#include <array>
#include <type_traits>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/offload/offload.h"

namespace winnow::cuda {
namespace {

using cpu::kBlockCols;
using cpu::kLeastDepth;
using cpu::kPanelRows;
using cpu::Panel;

constexpr int kOutputs = 4;
constexpr int kSplitThreads = kPanelRows / kOutputs;
constexpr int kThreads = cpu::kPanelSplits * kSplitThreads;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kFetchesInFlight = 4;
constexpr int kRuns = kBlockCols / kLeastDepth;

__device__ int SplitLane() { return static_cast<int>(threadIdx.x % kSplitThreads); }

// A weight is (code - zero point - Offset) * scale * Factor, with the codes as they are read here.
__device__ int Offset(WeightFormat format) { return format == WeightFormat::kFp4 ? cpu::kFp4Offset : 0; }

__device__ float Factor(WeightFormat format) {
  return format == WeightFormat::kFp8 ? cpu::kFp8ReadFactor : format == WeightFormat::kFp4 ? 0.5F : 1;
}

// Two FP8 codes, each already extended to 16 bits by its sign.
__device__ float2 ReadFp8(uint32_t extended) { return UnpackF16(extended << 7 & 0xBF80BF80); }

// Each kind of codes can load a thread's share of kLeastDepth inputs, and add their products to its Sums.
template <WeightFormat kFormat>
struct PlainCodes {
  using Sum = float;
  using Inputs = cpu::FloatInputs;
  using Word = std::conditional_t<kFormat == WeightFormat::kFp8, uint32_t, uint2>;

  __device__ static int Output(int i) { return kOutputs * SplitLane() + i; }

  __device__ void Load(const Panel& panel, int col) {
    const Word* from = reinterpret_cast<const Word*>(panel.codes) + col * kSplitThreads + SplitLane();
#pragma unroll
    for (int c = 0; c < kLeastDepth; ++c) words[c] = from[c * kSplitThreads];
  }

  __device__ void Multiply(const Inputs& x, int run, Sum (&sums)[kOutputs]) const {
#pragma unroll
    for (int c = 0; c < kLeastDepth; c += 4) {
      const float4 four = Load4(x.lanes + run * kLeastDepth + c);
      const float inputs[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 total = Fma(Widen(words[c + i]), inputs[i], {sums[0], sums[1], sums[2], sums[3]});
        memcpy(sums, &total, sizeof(total));
      }
    }
  }

  __device__ static float4 Widen(Word word) {
    if constexpr (kFormat == WeightFormat::kBf16) {
      return UnpackBf16(word);
    } else if constexpr (kFormat == WeightFormat::kF16) {
      return Join(UnpackF16(word.x), UnpackF16(word.y));
    } else {
      return Join(ReadFp8(PermuteBytes(word, 0, 0x9180)), ReadFp8(PermuteBytes(word, 0, 0xB3A2)));
    }
  }

  __device__ static float4 Join(float2 low, float2 high) { return {low.x, low.y, high.x, high.y}; }

  Word words[kLeastDepth];
};

template <WeightFormat kFormat>
struct PairCodes {
  using Sum = int;
  using Inputs = cpu::IntegerInputs;
  static constexpr int kLineWords = BitsPerWeight(kFormat) / 4;  // A thread's.
  static constexpr int kWords = kLeastDepth / 2 * kLineWords;

  __device__ static int Output(int i) { return kSplitThreads * i + SplitLane(); }

  __device__ void Load(const Panel& panel, int col) {
    const auto* from = reinterpret_cast<const uint32_t*>(panel.codes) + col / 2 * kLineWords * kSplitThreads;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = from[i * kSplitThreads + SplitLane()];
  }

  __device__ void Multiply(const Inputs& x, int run, Sum (&sums)[kOutputs]) const {
#pragma unroll
    for (int line = 0; line < kLeastDepth / 2; line += 4) {
      const int4 four = *reinterpret_cast<const int4*>(x.lanes + run * kLeastDepth / 2 + line);
      const int pairs[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 bytes = Widen(words + (line + i) * kLineWords);
        sums[0] = DotPairs<0>(pairs[i], bytes.x, sums[0]);
        sums[1] = DotPairs<0>(pairs[i], bytes.y, sums[1]);
        sums[2] = DotPairs<1>(pairs[i], bytes.x, sums[2]);
        sums[3] = DotPairs<1>(pairs[i], bytes.y, sums[3]);
      }
    }
  }

  // Both inputs' codes as neighbouring bytes: for outputs 0 and 2, and then for 1 and 3.
  __device__ static uint2 Widen(const uint32_t* line) {
    if constexpr (kFormat == WeightFormat::kInt8) {
      return {PermuteBytes(line[0], 0, 0x3120), PermuteBytes(line[1], 0, 0x3120)};
    } else if constexpr (kFormat == WeightFormat::kInt4) {
      const uint32_t word = PermuteBytes(line[0], 0, 0x3120);
      return {word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F};
    } else {
      const uint32_t first = RaiseFp4(line[0]);
      const uint32_t second = RaiseFp4(line[0] >> 16);
      return {PermuteBytes(first, second, 0x6240), PermuteBytes(first, second, 0x7351)};
    }
  }

  // Looks up the four lowest stored codes, among those with their top bit clear and among the others.
  __device__ static uint32_t RaiseFp4(uint32_t codes) {
    constexpr auto four = [](uint32_t first) {
      uint32_t word = 0;
      for (uint32_t i = 0; i < 4; ++i) word |= cpu::RaisedFp4((first + i) ^ cpu::kFp4Flip) << 8 * i;
      return word;
    };
    const uint32_t low = PermuteBytes(four(0), four(4), codes & 0x7777);
    const uint32_t high = PermuteBytes(four(8), four(12), codes & 0x7777);
    return PermuteBytes(low, high, MaskAndSet(codes >> 1, 0x4444, 0x3210));
  }

  uint32_t words[kWords];
};

// One line of a panel's table, for a thread's outputs.
template <typename Codes>
struct Scaling {
  __device__ void Load(const Panel& panel, int line) {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const int entry = line * kPanelRows + Codes::Output(i);
      bits[i] = panel.table.ScaleBits(entry);
      zero_points[i] = panel.ZeroPoint(entry);
    }
  }

  __device__ float Scale(const Panel& panel, float factor, int i) const {
    return ScaleValue(panel.table.scale_type, bits[i]) * factor;
  }
  __device__ float Zero(const Panel& panel, int i) const {
    return static_cast<float>(zero_points[i] + Offset(panel.format));
  }

  uint32_t bits[kOutputs];
  int zero_points[kOutputs];
};

struct Columns {
  int first;
  int end;
};

// Calls use(run) for each run of a block once its codes are loaded, with as many loads in flight as registers allow.
template <typename Codes, typename Use>
__device__ void ForEachRun(const Panel& panel, int col, Use use) {
  constexpr int kInFlight = sizeof(Codes) > 64 ? 1 : sizeof(Codes) > 32 ? 2 : kRuns;
#pragma unroll
  for (int first = 0; first < kRuns; first += kInFlight) {
    Codes codes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) codes[i].Load(panel, col + (first + i) * kLeastDepth);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) use(first + i, codes[i]);
  }
}

template <typename Codes>
__device__ void MultiplyPlain(const Panel& panel, const std::byte* input, Columns cols, float* out) {
  float totals[kOutputs] = {};
  for (int col = cols.first; col < cols.end; col += kBlockCols) {
    const auto& x = reinterpret_cast<const cpu::FloatInputs*>(input)[col / kBlockCols];
    const auto* scales = reinterpret_cast<const float*>(panel.table.scales);
    const float scale = panel.block_scaled ? scales[col / kBlockCols] * cpu::kFp8ReadFactor : 1;
    float sums[kOutputs] = {};
    ForEachRun<Codes>(panel, col, [&](int run, const Codes& codes) { codes.Multiply(x, run, sums); });
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) totals[i] = fmaf(sums[i], scale, totals[i]);
  }
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) out[Codes::Output(i)] = totals[i];
}

// Scales apply to the sums of kDepth inputs.
template <typename Codes, int kDepth>
__device__ void MultiplyGrouped(const Panel& panel, const std::byte* input, Columns cols, float* out) {
  constexpr int kDepthRuns = kDepth / kLeastDepth;
  const float factor = Factor(panel.format) * *panel.table.factor;
  int line = cols.first / panel.table.run;
  int left = (line + 1) * panel.table.run - cols.first;  // Of that line's inputs.
  float totals[kOutputs] = {};
  for (int col = cols.first; col < cols.end; col += kBlockCols) {
    const auto& x = reinterpret_cast<const typename Codes::Inputs*>(input)[col / kBlockCols];
    Scaling<Codes> scalings[kBlockCols / kDepth];
#pragma unroll
    for (auto& scaling : scalings) {
      scaling.Load(panel, line);
      left -= kDepth;
      line += left == 0;
      if (left == 0) left = panel.table.run;
    }
    typename Codes::Sum sums[kOutputs] = {};
    ForEachRun<Codes>(panel, col, [&](int run, const Codes& codes) {
      codes.Multiply(x, run, sums);
      if ((run + 1) % kDepthRuns != 0) return;
      const Scaling<Codes>& scaling = scalings[run / kDepthRuns];
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        auto sum = static_cast<float>(sums[i]);
        if constexpr (std::is_integral_v<typename Codes::Sum>) {
          sum = fmaf(-scaling.Zero(panel, i), x.totals[run + 1] - x.totals[run + 1 - kDepthRuns], sum) * x.step;
        }
        totals[i] = fmaf(sum, scaling.Scale(panel, factor, i), totals[i]);
        sums[i] = 0;
      }
    });
  }
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) out[Codes::Output(i)] = totals[i];
}

template <typename Codes>
__device__ void MultiplyGrouped(const Panel& panel, const std::byte* input, Columns cols, float* out) {
  if (panel.table.run % 64 == 0) return MultiplyGrouped<Codes, 64>(panel, input, cols, out);
  if (panel.table.run % 32 == 0) return MultiplyGrouped<Codes, 32>(panel, input, cols, out);
  MultiplyGrouped<Codes, 16>(panel, input, cols, out);
}

// Scales apply to each weight. It is many times slower.
__device__ void MultiplyScattered(const Panel& panel, const std::byte* input, Columns cols, float* out) {
  using Codes = PlainCodes<WeightFormat::kFp8>;  // For its order of outputs.
  const float factor = Factor(panel.format) * *panel.table.factor;
  float totals[kOutputs] = {};
  for (int block = cols.first; block < cols.end; block += kBlockCols) {
    float sums[kOutputs] = {};
    for (int col = block; col < block + kBlockCols; ++col) {
      Scaling<Codes> scaling;
      scaling.Load(panel, panel.table.Line(col));
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        uint32_t code = panel.Code(Codes::Output(i), col);
        if (panel.format == WeightFormat::kFp4) code = cpu::RaisedFp4(code);
        const float value = panel.HasPairs() ? static_cast<float>(code) - scaling.Zero(panel, i) : Codes::Widen(code).x;
        sums[i] = fmaf(reinterpret_cast<const float*>(input)[col], value * scaling.Scale(panel, factor, i), sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) totals[i] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) out[Codes::Output(i)] = totals[i];
}

template <WeightFormat kFormat>
__device__ void MultiplySplit(const Panel& panel, const std::byte* input, Columns cols, float* out) {
  constexpr bool kPlain = BitsPerWeight(kFormat) == 16 || kFormat == WeightFormat::kFp8;
  using Codes = std::conditional_t<kPlain, PlainCodes<kFormat>, PairCodes<kFormat>>;
  if constexpr (kPlain) {
    if (kFormat != WeightFormat::kFp8 || panel.block_scaled) return MultiplyPlain<Codes>(panel, input, cols, out);
  }
  if constexpr (BitsPerWeight(kFormat) < 16) {
    if (panel.table.HasRuns()) return MultiplyGrouped<Codes>(panel, input, cols, out);
    MultiplyScattered(panel, input, cols, out);
  }
}

struct Params {
  HostLink link;
  SharedGemm gemm;
};

// Where a job's panel is on the GPU, once the whole block has fetched it if it must.
__device__ std::byte* Obtain(const Params& params, const offload::Job& job, int panel) {
  const offload::SlicedMatrix& weights = params.gemm.weights;
  std::byte* place = job.slot < 0 ? params.link.staging + blockIdx.x * weights.panel_bytes
                                  : params.gemm.cache + job.slot * weights.SliceBytes() + panel * weights.panel_bytes;
  if (!job.fetched) return place;
  const auto* from = reinterpret_cast<const uint4*>(weights.Slice(job.expert, job.slice) + panel * weights.panel_bytes);
  const auto count = static_cast<int>(weights.panel_bytes / sizeof(uint4));
  for (int first = threadIdx.x; first < count; first += kFetchesInFlight * kThreads) {
    uint4 words[kFetchesInFlight];
#pragma unroll
    for (int i = 0; i < kFetchesInFlight; ++i) {
      if (first + i * kThreads < count) words[i] = __ldcs(from + first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kFetchesInFlight; ++i) {
      if (first + i * kThreads < count) reinterpret_cast<uint4*>(place)[first + i * kThreads] = words[i];
    }
  }
  __syncthreads();
  return place;
}

// Blocks claim panels, so those that are cached run beside those that wait for the bus.
template <WeightFormat kFormat>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerMultiprocessor) void PanelGemmKernel(const __grid_constant__ Params params) {
  __shared__ float splits[cpu::kPanelSplits][kPanelRows];
  __shared__ int claimed;
  const HostLink& link = params.link;
  const offload::SlicedMatrix& weights = params.gemm.weights;
  const int split = threadIdx.x / kSplitThreads;
  const int split_cols = cpu::SplitCols(weights.first);
  const Columns cols = {split * split_cols, min((split + 1) * split_cols, weights.first.cols)};
  AwaitPredecessor();

  const int tasks = link.work->job_count * weights.slice_panels;
  for (;;) {
    if (threadIdx.x == 0) claimed = atomicAdd(&link.counters->claimed_panels, 1);
    __syncthreads();
    const int task = claimed;
    if (task >= tasks) return;
    const offload::Job job = link.work->jobs[task / weights.slice_panels];
    const int index = task % weights.slice_panels;
    Panel panel = weights.first.At(Obtain(params, job, index));
    panel.format = kFormat;  // As it already is, but now the compiler knows.
    for (int member = job.first; member < job.first + job.count; ++member) {
      const int choice = link.work->members[member];
      const int vector = choice / params.gemm.request.choices_per_input;
      MultiplySplit<kFormat>(panel, link.on_gpu.inputs + vector * cpu::PreparedBytes(panel), cols, splits[split]);
      __syncthreads();
      if (threadIdx.x < kPanelRows) {
        float sum = splits[0][threadIdx.x];
        for (int i = 1; i * split_cols < panel.cols; ++i) sum += splits[i][threadIdx.x];
        const int first_output = (job.slice * weights.slice_panels + index) * kPanelRows;
        link.on_gpu.sums[choice * weights.Outputs() + first_output + threadIdx.x] = sum;
      }
      __syncthreads();
    }
  }
}

}  // namespace

void LaunchPanelGemm(Stream& stream, const HostLink& link, const SharedGemm& gemm) {
  using enum WeightFormat;
  constexpr std::array kKernels = {PanelGemmKernel<kBf16>, PanelGemmKernel<kF16>,  PanelGemmKernel<kFp8>,
                                   PanelGemmKernel<kInt8>, PanelGemmKernel<kInt4>, PanelGemmKernel<kFp4>};
  const int panels = std::min(gemm.request.choices, gemm.weights.experts) * gemm.weights.Panels();
  const int blocks =
      std::min({panels, kBlocksPerMultiprocessor * stream.gpu().multiprocessors, offload::kMaxGemmBlocks});
  stream.Launch(kKernels[static_cast<int>(gemm.weights.first.format)], {dim3(blocks), kThreads}, Params{link, gemm});
}

}  // namespace winnow::cuda
