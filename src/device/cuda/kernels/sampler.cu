// Gumbel-max sampling, with no sort and no softmax.
//
// Many blocks first draw from the whole vocabulary. One block then checks the draw against the truncation. Top-p keeps
// a prefix of the tokens by value, so a draw that it rejects rules out every token that is no larger: drawing again
// among the larger ones, with the same noise, reaches the exact winner, usually at once.

#include "device/cuda/kernels/common/radix_select.cuh"
#include "device/cuda/kernels/sampler.h"

namespace winnow::cuda {
namespace {

constexpr int kPartThreads = 256;

struct Join {
  __device__ PartialSample operator()(const PartialSample& a, const PartialSample& b) const { return a.Join(b); }
};

// Every thread gets the result.
__device__ PartialSample JoinBlock(const PartialSample& mine) {
  return BlockReduce(mine, PartialSample::None(), Join{});
}

// One line of logits, as its request sees it.
class Line {
 public:
  __device__ Line(const SampleOp& op, int line, int row, int slot)
      : sampling_(op.sequences.states[slot].sampling),
        logits_(op.logits + int64_t{line} * op.sequences.vocabulary),
        counts_(sampling_.Penalized() ? op.sequences.Counts(slot) : nullptr),
        chain_(op.sequences.Chain(slot)),
        biases_(op.sequences.Biases(slot)),
        bias_count_(op.sequences.states[slot].biases) {
    const int predicted = op.rows.position[row] + op.ahead;
    drafts_ = predicted - 1 - op.sequences.states[slot].position;
    noise_key_ = DeriveKey(sampling_.key, predicted);
    const int mask = op.mask_index != nullptr ? op.mask_index[line] : -1;
    mask_ = mask >= 0 ? op.masks + int64_t{mask} * CeilDiv(op.sequences.vocabulary, 32) : nullptr;
  }

  __device__ const Sampling& sampling() const { return sampling_; }

  // Calls use(token, z) for this thread's share of the tokens.
  template <typename Use>
  __device__ void ForEach(int begin, int end, Use use) const {
    Sweep(
        begin + threadIdx.x, end, blockDim.x, [&](int token) { return logits_[token]; },
        [&](int token, float logit) { use(token, Adjust(token, logit)); });
  }

  __device__ float Z(int token) const { return Adjust(token, logits_[token]); }

  // The block's draw among the tokens whose z has a key of at least `floor`.
  __device__ PartialSample DrawFrom(int begin, int end, uint32_t floor) const {
    PartialSample best = PartialSample::None();
    ForEach(begin, end, [&](int token, float z) {
      if (z == -INFINITY || OrderedKey(z) < floor) return;
      best = best.Join({sampling_.temperature > 0 ? z + GumbelNoise(noise_key_, token) : z, token, z, z, 1});
    });
    return JoinBlock(best);
  }

 private:
  // -infinity for a masked token, and +infinity for a logit that is not finite.
  __device__ float Adjust(int token, float logit) const {
    if (!isfinite(logit)) return INFINITY;
    if (mask_ != nullptr && (mask_[token / 32] >> token % 32 & 1) == 0) return -INFINITY;
    if (bias_count_ > 0) logit += FindBias(biases_, bias_count_, token);
    if (counts_ != nullptr) {
      int drafted = 0;
      for (int link = 1; link <= drafts_; ++link) drafted += chain_[link] == token;
      logit = Penalize(logit, sampling_, counts_[token], drafted);
    }
    return sampling_.temperature > 0 ? logit / sampling_.temperature : logit;
  }

  Sampling sampling_;
  const float* logits_;
  const uint16_t* counts_;
  const int32_t* chain_;
  const TokenBias* biases_;
  int bias_count_;
  const uint32_t* mask_;
  int drafts_;
  uint64_t noise_key_;
};

// The grid is [lines, parts].
__global__ __launch_bounds__(kPartThreads) void PartialSampleKernel(const __grid_constant__ PartialSampleOp op) {
  AwaitPredecessor();
  const int row = op.sample.Row(blockIdx.x);
  const int slot = op.sample.rows.slot[row];
  if (slot < 0 || !op.sample.Wants(blockIdx.x)) return;
  const int begin = op.first_token + blockIdx.y * kPartialSampleTokens;
  const PartialSample best =
      Line(op.sample, blockIdx.x, row, slot).DrawFrom(begin, min(begin + kPartialSampleTokens, op.end_token), 0);
  if (threadIdx.x == 0) op.partial_samples[int64_t{blockIdx.x} * op.stride + blockIdx.y] = best;
}

// A warp takes a line.
__global__ __launch_bounds__(kWarpSize) void ReduceSamplesKernel(const __grid_constant__ ReduceSamplesOp op) {
  AwaitPredecessor();
  const PartialSample best = WarpReduce(op.Best(blockIdx.x, Lane(), kWarpSize), Join{});
  if (Lane() == 0) op.Decide(blockIdx.x, best);
}

// Whether the tokens above `drawn` hold less than top_p of the probability of those from `floor` up. That is settled as
// soon as enough is found at or below it, which is usually early.
__device__ bool TopPKeeps(const Line& line, int vocabulary, const PartialSample& all, uint32_t floor, float drawn) {
  constexpr int kStretch = 8 * kSelectThreads;
  if (drawn == all.peak) return true;
  const float top_p = line.sampling().top_p;
  const float enough = (1.001F - top_p) * all.mass;  // The margin covers every rounding.
  float larger = 0;
  float total = 0;
  for (int begin = 0; begin < vocabulary; begin += kStretch) {
    line.ForEach(begin, min(begin + kStretch, vocabulary), [&](int, float z) {
      const float mass = OrderedKey(z) >= floor ? __expf(z - all.peak) : 0;
      total += mass;
      larger += z > drawn ? mass : 0;
    });
    if (BlockReduce(total - larger, 0.0F, Add{}) > enough) return true;
  }
  return BlockReduce(larger, 0.0F, Add{}) < top_p * BlockReduce(total, 0.0F, Add{});
}

// The winner among the tokens that min-p, top-k and top-p leave, given the winner among all.
__device__ int Truncate(const Line& line, int vocabulary, const PartialSample& draw) {
  const Sampling& sampling = line.sampling();
  int token = draw.token;
  if (draw.SurelyStays(sampling)) return token;

  uint32_t floor = sampling.min_p > 0 ? OrderedKey(draw.peak + logf(sampling.min_p)) : 0;
  if (sampling.top_k > 0 && sampling.top_k < vocabulary) {
    const auto keys = KeysOf(vocabulary, [&](int i) { return line.Z(i); });
    floor = max(floor, SelectAmong(vocabulary, keys).FindThreshold(sampling.top_k).key);
  }
  if (OrderedKey(line.Z(token)) < floor) token = line.DrawFrom(0, vocabulary, floor).token;

  while (sampling.top_p < 1 && !TopPKeeps(line, vocabulary, draw, floor, line.Z(token))) {
    token = line.DrawFrom(0, vocabulary, OrderedKey(line.Z(token)) + 1).token;
  }
  return token;
}

__global__ __launch_bounds__(kSelectThreads) void SampleKernel(const __grid_constant__ PartialSampleOp parts) {
  AwaitPredecessor();
  const SampleOp& op = parts.sample;
  if (!op.Wants(blockIdx.x)) return;
  const int row = op.Row(blockIdx.x);
  const int slot = op.rows.slot[row];
  int token = -1;
  if (slot >= 0) {
    const Line line(op, blockIdx.x, row, slot);
    PartialSample draw = PartialSample::None();
    for (int part = threadIdx.x; part < parts.parts; part += kSelectThreads) {
      draw = draw.Join(parts.partial_samples[int64_t{blockIdx.x} * parts.stride + part]);
    }
    draw = JoinBlock(draw);
    if (isfinite(draw.peak)) token = Truncate(line, op.sequences.vocabulary, draw);
  }
  if (threadIdx.x == 0) op.tokens[blockIdx.x] = token;
}

__global__ __launch_bounds__(kSelectThreads) void LogprobsKernel(const __grid_constant__ LogprobsOp op) {
  AwaitPredecessor();
  const int slot = op.rows.slot[op.index != nullptr ? op.index[blockIdx.x] : blockIdx.x];
  const int token = op.tokens[blockIdx.x];
  const int listed = slot >= 0 && token >= 0 ? op.sequences.states[slot].top_logprobs : -1;
  if (listed < 0) return;

  const int vocabulary = op.sequences.vocabulary;
  const float* logits = op.logits + int64_t{blockIdx.x} * vocabulary;
  const auto logit = [&](int i) { return logits[i]; };
  float peak = -INFINITY;
  Sweep(threadIdx.x, vocabulary, kSelectThreads, logit, [&](int, float value) { peak = fmaxf(peak, value); });
  peak = BlockReduce(peak, -INFINITY, Max{});
  float total = 0;
  Sweep(threadIdx.x, vocabulary, kSelectThreads, logit, [&](int, float value) { total += expf(value - peak); });
  const float log_total = logf(BlockReduce(total, 0.0F, Add{}));

  TokenLogprob* out = op.out + int64_t{blockIdx.x} * op.stride;
  const auto entry = [&](int i) { return TokenLogprob{i, logits[i] - peak - log_total}; };
  if (threadIdx.x == 0) out[0] = entry(token);
  if (listed == 0) return;
  SelectAmong(vocabulary, KeysOf(vocabulary, logit)).SelectLargest(listed, [&](int rank, int i) {
    out[1 + rank] = entry(i);
  });
}

}  // namespace

void LaunchSample(Stream& stream, const SampleOp& op, PartialSample* partial_samples) {
  const int count = CeilDiv(op.sequences.vocabulary, kPartialSampleTokens);
  const PartialSampleOp parts = {op, 0, op.sequences.vocabulary, count, partial_samples, count};
  LaunchPartialSample(stream, parts);
  stream.Launch(SampleKernel, {dim3(op.count), kSelectThreads}, parts);
}

void LaunchPartialSample(Stream& stream, const PartialSampleOp& op) {
  stream.Launch(PartialSampleKernel, {dim3(op.sample.count, op.parts), kPartThreads}, op);
}

void LaunchReduceSamples(Stream& stream, const ReduceSamplesOp& op) {
  stream.Launch(ReduceSamplesKernel, {dim3(op.sample.count), kWarpSize}, op);
}

void LaunchLogprobs(Stream& stream, const LogprobsOp& op) {
  stream.Launch(LogprobsKernel, {dim3(op.count), kSelectThreads}, op);
}

}  // namespace winnow::cuda
