// Kimi Delta Attention, token by token.
//
// A block holds one head's state in registers, and takes a sequence's tokens a tile at a time. First each warp prepares
// one token's inputs, then all threads step through the tile, and then each warp finishes its token's output.

#include "device/cuda/kernels/kda/common.cuh"

namespace winnow::cuda {
namespace {

constexpr int kTileTokens = kStepwiseKdaThreads / kWarpSize;

struct StepwiseParams {
  KdaOp op;
  KdaTokens tokens;
};

struct KdaToken {
  float4 query[kWarpSize];
  float4 key[kWarpSize];
  float4 decay[kWarpSize];
  float4 value[kWarpSize];  // The output takes its place.
  float beta;
};

// What PrepareToken and KdaOutput will read of the weights and the rings.
__device__ void Prefetch(const KdaOp& op, int slot, int head, const KdaOp::Span& span) {
  const int channel = head * kKdaDim + 4 * Lane();
  if (Warp() < KdaOp::kDecay) PrefetchToL2(op.convolutions[Warp()] + channel * kConvTaps);
  if (Warp() == KdaOp::kDecay) {
    PrefetchToL2(op.decay_bias + channel);
    PrefetchToL2(op.norm + 4 * Lane());
    PrefetchToL2(op.log_rate + head);
  }
  const int position = span.start - 1 - Warp();
  if (position < max(span.first - RecentRows::kLookBack, 0) || Lane() / 2 > KdaOp::kBeta) return;
  const int part = Lane() / 2;
  PrefetchToL2(op.recent.Kept(slot, position) + op.Column(part, head) +
               (part < KdaOp::kBeta ? Lane() % 2 * kKdaDim / 2 : 0));
}

__device__ void PrepareToken(const KdaOp& op, int row, int head, int position, KdaToken& token) {
  const Bf16* const line = op.recent.At(op.rows, row, position);
  const auto load = [&](int part) { return Load4(line + op.Column(part, head) + 4 * Lane()); };
  const KdaPast past(op, row, position);
  const auto convolve = [&](int part) { return KdaConvolution(op, part, head, past).Next(load(part)); };
  const Bf16 beta = line[op.Column(KdaOp::kBeta, head)];
  const float4 log_decay = KdaDecay(op, head).Log2(load(KdaOp::kDecay));
  const float4 query = convolve(KdaOp::kQuery);
  const float4 key = convolve(KdaOp::kKey);
  token.value[Lane()] = convolve(KdaOp::kValue);
  token.decay[Lane()] = Exp2(log_decay);
  if (Lane() == 0) token.beta = Sigmoid(ToFloat(beta));
  token.query[Lane()] = KdaUnitLength(query);
  token.key[Lane()] = KdaUnitLength(key);
}

// The sum of component Lane() / 4 % 4 over the lanes that share four values. Lanes swap halves of their work, so that
// it takes 5 shuffles instead of 16.
__device__ float ReduceScatter(float4 x) {
  const bool upper = (Lane() & 8) != 0;
  const bool odd = (Lane() & 4) != 0;
  const float first = (upper ? x.z : x.x) + ShuffleXor(upper ? x.x : x.z, 8);
  const float second = (upper ? x.w : x.y) + ShuffleXor(upper ? x.y : x.w, 8);
  return WarpReduce<4>((odd ? second : first) + ShuffleXor(odd ? first : second, 4), Add{});
}

struct ThreadKeys {
  __device__ explicit ThreadKeys(const float4* all) {
    const float4 quads[] = {all[Lane() % kKdaKeyLanes], all[kKdaKeyLanes + Lane() % kKdaKeyLanes]};
    static_assert(sizeof quads == sizeof at);
    memcpy(at, quads, sizeof at);
  }

  float at[kKdaThreadKeys];
};

__device__ void DeltaRuleStep(KdaToken& token, float4 (&state)[kKdaThreadKeys]) {
  float& value = reinterpret_cast<float*>(token.value)[threadIdx.x / 4];
  const float target = value;
  const ThreadKeys key(token.key), decay(token.decay), query(token.query);
  float4 sums = {};
#pragma unroll
  for (int i = 0; i < kKdaThreadKeys; ++i) {
    state[i] = state[i] * decay.at[i];
    sums = Fma(state[i], key.at[i], sums);
  }
  const float own = (target - ReduceScatter(sums)) * token.beta;
  const auto from = [&](int component) {
    return __shfl_sync(kAllLanes, own, Lane() / kKdaKeyLanes * kKdaKeyLanes + 4 * component);
  };
  const float4 delta = {from(0), from(1), from(2), from(3)};
  sums = {};
#pragma unroll
  for (int i = 0; i < kKdaThreadKeys; ++i) {
    state[i] = Fma(delta, key.at[i], state[i]);
    sums = Fma(state[i], query.at[i], sums);
  }
  const float result = ReduceScatter(sums);
  if (Lane() % 4 == 0) value = result;
}

__device__ void RunSequence(const KdaOp& op, KdaTokens tokens, int row, int head) {
  __shared__ KdaToken tile[kTileTokens];
  const KdaOp::Span span = op.SpanOf(row, head);
  const KdaChunkRange chunks(span, op.recent.rewind);
  const bool leads = tokens == KdaTokens::kBeforeChunks;
  const int begin = tokens == KdaTokens::kAfterChunks && !chunks.IsEmpty() ? chunks.end : span.first;
  const int end = leads ? chunks.begin : span.end;
  if (begin == end || (leads && chunks.IsEmpty())) return;

  const int slot = op.rows.slot[row];
  const auto stored = [&](int in_slot, int key) -> float4& {
    return reinterpret_cast<float4*>(op.State(in_slot, head))[key * kStepwiseKdaThreads + threadIdx.x];
  };
  float4 state[kKdaThreadKeys];
#pragma unroll
  for (int i = 0; i < kKdaThreadKeys; ++i) state[i] = begin > 0 ? stored(slot, i) : float4{};
  const auto store = [&](int to_slot) {
#pragma unroll
    for (int i = 0; i < kKdaThreadKeys; ++i) stored(to_slot, i) = state[i];
  };

  Prefetch(op, slot, head, span);
  AwaitPredecessor();

  const int row_0 = row - span.start;  // Where position 0 would be.
  for (int first = begin; first < end; first += kTileTokens) {
    const int own = first + Warp();
    const bool has_output = own >= span.start && own < end;
    const int64_t output = KdaOutputIndex(op, row_0 + own, head);
    const float4 gates = has_output ? Load4(op.gates + output) : float4{};
    if (own < end) PrepareToken(op, row, head, own, tile[Warp()]);
    __syncthreads();
    for (int position = first; position < min(first + kTileTokens, end); ++position) {
      DeltaRuleStep(tile[position - first], state);
      if (position + 1 == (leads ? end : span.commit)) store(slot);
      const int snapshot = position >= span.start ? op.SnapshotSlot(row_0 + position, position) : -1;
      if (snapshot < 0) continue;
      store(snapshot);
      op.CompleteSnapshot(row_0 + position, head, threadIdx.x, kStepwiseKdaThreads);
    }
    __syncthreads();
    if (has_output) Store4(op.out + output, KdaOutput(op, tile[Warp()].value[Lane()], gates));
  }
  if (threadIdx.x == 0 && !leads) op.Committed(slot, head) = span.commit;
}

__global__ __launch_bounds__(kStepwiseKdaThreads) void StepwiseKdaKernel(
    const __grid_constant__ StepwiseParams params) {
  // Only the chunked kernel writes a state just before this one. After a GEMM, the state is loaded while that runs.
  if (params.tokens == KdaTokens::kAfterChunks) AwaitPredecessor();
  ForEachKdaSequence(params.op, [&](int row) { RunSequence(params.op, params.tokens, row, blockIdx.x); });
  AwaitPredecessor();
}

}  // namespace

void LaunchStepwiseKda(Stream& stream, const KdaOp& op, KdaTokens tokens) {
  stream.Launch(StepwiseKdaKernel, {KdaSequenceBlocks(op), kStepwiseKdaThreads}, StepwiseParams{op, tokens});
}

}  // namespace winnow::cuda
