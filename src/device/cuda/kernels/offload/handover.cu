// Hands a GEMM's inputs to the CPU, and takes its sums back.

#include <algorithm>

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/offload/offload.h"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr unsigned kPollsBeforeWatch = 1024;
static_assert(cpu::kBlockCols == 2 * kWarpSize);

// Returns whether the flag came to the last request's number in time.
__device__ bool AwaitHost(const HostLink& link, const uint32_t* flag) {
  if (__ldcg(&link.counters->gave_up) != 0) return false;
  const uint32_t number = __ldcg(&link.counters->request);
  for (unsigned polls = 1; ReadHostFlag(flag) != number; ++polls) {
    if (polls % kPollsBeforeWatch != 0 || ReadHostFlag(&link.mailbox->timed_out) == 0) continue;
    link.counters->gave_up = 1;
    return false;
  }
  return true;
}

// The whole grid calls this. Only its first block polls the host, since reads of one line there take turns, at about a
// microsecond each.
__device__ bool AwaitCpuSums(const HostLink& link) {
  offload::Counters& counters = *link.counters;
  if (threadIdx.x == 0) {
    const uint32_t number = __ldcg(&counters.request);
    if (blockIdx.x == 0) {
      AwaitHost(link, &link.mailbox->finished);
      RaiseCount(&counters.answers, 1);
    }
    while (static_cast<int32_t>(ReadCount(&counters.answers) - number) < 0) __nanosleep(50);
  }
  return !__syncthreads_or(threadIdx.x == 0 && __ldcg(&counters.gave_up) != 0);
}

// A GEMM's sums, from whichever side made each. If the CPU is late, all are NaN.
class Sums {
 public:
  __device__ Sums(const HostLink& link, const offload::SlicedMatrix& weights)
      : link_(link), weights_(weights), complete_(AwaitCpuSums(link)) {}

  // Of two neighbouring outputs.
  __device__ float2 At(int choice, int output) const {
    if (!complete_) return {NAN, NAN};
    const int slice = output / cpu::kPanelRows / weights_.slice_panels;
    const float* sums = link_.work->cpu_slices[choice] >> slice & 1 ? link_.on_host.sums : link_.on_gpu.sums;
    return __ldcv(reinterpret_cast<const float2*>(sums + choice * weights_.Outputs() + output));
  }

 private:
  const HostLink& link_;
  const offload::SlicedMatrix& weights_;
  bool complete_;
};

// A warp calls these, with two neighbouring BF16 inputs in each lane.
__device__ void Prepare(uint32_t pair, cpu::FloatInputs& block) {
  reinterpret_cast<float2*>(block.lanes)[Lane()] = UnpackBf16(pair);
}

__device__ void Prepare(uint32_t pair, cpu::IntegerInputs& block) {
  constexpr uint32_t kExponent = 0xFF << 23;
  constexpr uint32_t kLeastPower = 15 << 23;  // So that the step is a normal number.
  const uint32_t power = __reduce_max_sync(kAllLanes, max(max(pair & kExponent, pair << 16 & kExponent), kLeastPower));
  // An input that is not finite makes the step infinite, and then no product is finite either.
  const float step = __uint_as_float(power) * 0x1p-14F;
  const float inverse = __uint_as_float((254U << 23) - __float_as_uint(step));
  const float2 values = UnpackBf16(pair);
  const int low = __float2int_rn(values.x * inverse);
  const int high = __float2int_rn(values.y * inverse);
  block.lanes[Lane()] = static_cast<int32_t>((low & 0xFFFF) | static_cast<uint32_t>(high) << 16);

  // The rest is one store too, of a whole line of the host's cache.
  constexpr int kRuns = cpu::kBlockCols / cpu::kLeastDepth;
  constexpr int kRestWords = (sizeof(block) - sizeof(block.lanes)) / sizeof(float);
  float rest = Lane() == 0 ? step : 0;
#pragma unroll
  for (int run = 1; run <= kRuns; ++run) {
    const int total = __reduce_add_sync(kAllLanes, 2 * Lane() < run * cpu::kLeastDepth ? low + high : 0);
    if (Lane() == 1 + run) rest = static_cast<float>(total);
  }
  if (Lane() < kRestWords) reinterpret_cast<float*>(&block)[kWarpSize + Lane()] = rest;
}

template <typename Block>
__device__ void PrepareBoth(const HostLink& link, uint32_t pair, int index) {
  Prepare(pair, reinterpret_cast<Block*>(link.on_host.inputs)[index]);
  Prepare(pair, reinterpret_cast<Block*>(link.on_gpu.inputs)[index]);
}

// Calls body(line, column, index) with a warp for each kBlockCols columns of each line, and two columns in each lane.
template <typename Body>
__device__ void ForEachBlock(int lines, int cols, Body body) {
  const int blocks = cols / cpu::kBlockCols;
  for (int index = blockIdx.x * kWarps + Warp(); index < lines * blocks; index += gridDim.x * kWarps) {
    body(index / blocks, index % blocks * cpu::kBlockCols + 2 * Lane(), index);
  }
}

// The last block to finish posts the request, and brings the GPU's work from the mailbox.
__device__ void Post(const HostLink& link, const SharedGemm& gemm) {
  offload::Mailbox& mailbox = *link.mailbox;
  offload::Counters& counters = *link.counters;
  const int choices = gemm.request.choices;
  const bool gave_up = __ldcg(&counters.gave_up) != 0;
  if (blockIdx.x == 0 && !gave_up) {
    for (int i = threadIdx.x; i < choices; i += kThreads) mailbox.chosen[i] = gemm.chosen[i];
    if (threadIdx.x == 0) mailbox.request = gemm.request;
  }
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence_system();
    is_last = atomicInc(&counters.finished_blocks, gridDim.x - 1) == gridDim.x - 1;
  }
  if (!__syncthreads_or(is_last)) return;

  __shared__ int jobs;
  if (threadIdx.x == 0) {
    __threadfence();
    if (!gave_up) SetHostFlag(&mailbox.posted, ++counters.request);
    counters.claimed_panels = 0;
    link.work->job_count = jobs = AwaitHost(link, &mailbox.planned) ? __ldcv(&mailbox.work.job_count) : 0;
  }
  __syncthreads();
  // In one loop, so that all of these reads cross the bus together.
  const int member_words = CeilDiv<int>(choices * sizeof(int16_t), sizeof(int));
  const int slice_words = CeilDiv<int>(choices, sizeof(int));
  const auto word = [&](offload::WorkList& work, int i) {
    if (i < member_words) return reinterpret_cast<int*>(work.members) + i;
    i -= member_words;
    return i < slice_words ? reinterpret_cast<int*>(work.cpu_slices) + i
                           : reinterpret_cast<int*>(work.jobs) + i - slice_words;
  };
  const int words = member_words + slice_words + jobs * static_cast<int>(sizeof(offload::Job) / sizeof(int));
  for (int i = threadIdx.x; i < words; i += kThreads) *word(*link.work, i) = __ldcv(word(mailbox.work, i));
}

struct PostParams {
  HostLink link;
  SharedGemm gemm;
  Normed x;
  int experts_per_token;
  offload::SlicedMatrix gate_up;
  float limit = 0;  // See MlpWeights.
};

__device__ void Prepare(const PostParams& params, uint32_t pair, int index) {
  if (params.gemm.weights.first.TakesIntegers()) return PrepareBoth<cpu::IntegerInputs>(params.link, pair, index);
  PrepareBoth<cpu::FloatInputs>(params.link, pair, index);
}

__global__ __launch_bounds__(kThreads) void PostGateUpKernel(const __grid_constant__ PostParams params) {
  AwaitPredecessor();
  const Normed& x = params.x;
  ForEachBlock(params.gemm.request.choices / params.experts_per_token, x.width, [&](int row, int col, int index) {
    Prepare(params, *reinterpret_cast<const uint32_t*>(x.values + row * x.width + col), index);
  });
  Post(params.link, params.gemm);
}

__global__ __launch_bounds__(kThreads) void PostDownKernel(const __grid_constant__ PostParams params) {
  AwaitPredecessor();
  const Sums sums(params.link, params.gate_up);
  const int width = params.gemm.weights.first.cols;
  ForEachBlock(params.gemm.request.choices, width, [&](int choice, int col, int index) {
    if (params.gemm.chosen[choice] < 0) return;
    const float2 gate = sums.At(choice, col);
    const float2 up = sums.At(choice, width + col);
    const float scale = InverseRms(params.x, choice / params.experts_per_token);
    Prepare(params,
            PackBf16(Swiglu(gate.x * scale, up.x * scale, params.limit),
                     Swiglu(gate.y * scale, up.y * scale, params.limit)),
            index);
  });
  Post(params.link, params.gemm);
}

struct CollectParams {
  HostLink link;
  SharedGemm gemm;
  int experts_per_token;
  Bf16* outputs;
};

__global__ __launch_bounds__(kThreads) void CollectSumsKernel(const __grid_constant__ CollectParams params) {
  AwaitPredecessor();
  const Sums sums(params.link, params.gemm.weights);
  const int hidden = params.gemm.weights.Outputs();
  ForEachBlock(params.gemm.request.choices, hidden, [&](int choice, int col, int /*index*/) {
    if (params.gemm.chosen[choice] < 0) return;
    const float2 two = sums.At(choice, col);
    const int pair = choice + choice / params.experts_per_token;
    *reinterpret_cast<uint32_t*>(params.outputs + pair * hidden + col) = PackBf16(two.x, two.y);
  });
}

// No more blocks than can run at once, since each must wait and then report.
Grid GridFor(const Stream& stream, int lines, int cols) {
  const int blocks = CeilDiv(lines * (cols / cpu::kBlockCols), kWarps);
  return {dim3(std::min(blocks, 2 * stream.gpu().multiprocessors)), kThreads};
}

}  // namespace

void LaunchPostGateUp(Stream& stream, const HostLink& link, const SharedGemm& gemm, const Normed& x) {
  const int per_token = gemm.request.choices_per_input;
  stream.Launch(PostGateUpKernel, GridFor(stream, gemm.request.choices / per_token, x.width),
                PostParams{link, gemm, x, per_token});
}

void LaunchPostDown(Stream& stream, const HostLink& link, const SharedGemm& gemm, const SharedGemm& gate_up,
                    const Normed& x, float limit) {
  stream.Launch(PostDownKernel, GridFor(stream, gemm.request.choices, gemm.weights.first.cols),
                PostParams{link, gemm, x, gate_up.request.choices_per_input, gate_up.weights, limit});
}

void LaunchCollectSums(Stream& stream, const HostLink& link, const SharedGemm& gemm, int experts_per_token,
                       Bf16* outputs) {
  stream.Launch(CollectSumsKernel, GridFor(stream, gemm.request.choices, gemm.weights.Outputs()),
                CollectParams{link, gemm, experts_per_token, outputs});
}

}  // namespace winnow::cuda
