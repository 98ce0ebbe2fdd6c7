#include <algorithm>
#include <cmath>

#include "device/cpu/index_vectors.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

// One head of the sequence whose rows start at `row`.
class KdaHead {
 public:
  KdaHead(const KdaOp& op, int row, int head) : op_(op), row_(row), head_(head) {}

  void Run() const {
    constexpr int kStateSize = kKdaDim * kKdaDim;
    const KdaOp::Span span = op_.SpanOf(row_, head_);
    float* const stored = op_.State(op_.rows.slot[row_], head_);
    alignas(64) float state[kStateSize] = {};
    if (span.first > 0) std::copy_n(stored, kStateSize, state);
    for (int position = span.first; position < span.end; ++position) {
      if (position == span.commit && position > span.first) std::copy_n(state, kStateSize, stored);
      float result[kKdaDim];
      DeltaRuleStep(Inputs(position), state, result);
      if (position < span.start) continue;
      const int row = row_ + position - span.start;
      WriteOutput(row, result);
      if (const int snapshot = op_.SnapshotSlot(row, position); snapshot >= 0) {
        std::copy_n(state, kStateSize, op_.State(snapshot, head_));
        op_.CompleteSnapshot(row, head_, 0, 1);
      }
    }
    op_.Committed(op_.rows.slot[row_], head_) = span.commit;
  }

 private:
  const Bf16* Projection(int part, int position) const {
    return op_.recent.At(op_.rows, row_, position) + op_.Column(part, head_);
  }

  DeltaRuleInputs Inputs(int position) const {
    DeltaRuleInputs token{.beta = 1 / (1 + std::exp(-ToFloat(*Projection(KdaOp::kBeta, position))))};
    Convolve(KdaOp::kQuery, position, token.query);
    Convolve(KdaOp::kKey, position, token.key);
    Convolve(KdaOp::kValue, position, token.value);
    SetLength(token.query, 1 / std::sqrt(float{kKdaDim}));
    SetLength(token.key, 1);

    Widen(Projection(KdaOp::kDecay, position), 1, kKdaDim, token.decay);
    AddScaled(Line(op_.decay_bias, head_, kKdaDim), 1, kKdaDim, token.decay);
    Affine(token.decay, std::exp(op_.log_rate[head_]), 0, kKdaDim, token.decay);
    Sigmoid(token.decay, kKdaDim, token.decay);
    Exponentiate(token.decay, 0, op_.least_log_decay, kKdaDim, token.decay);
    return token;
  }

  // Into zeros.
  void Convolve(int part, int position, float* out) const {
    const float* weights = Line(op_.convolutions[part], head_, int64_t{kKdaDim} * kConvTaps);
    for (int tap = std::max(kConvTaps - 1 - position, 0); tap < kConvTaps; ++tap) {
      const Bf16* x = Projection(part, position - (kConvTaps - 1) + tap);
      for (int i = 0; i < kKdaDim; ++i) out[i] += weights[i * kConvTaps + tap] * ToFloat(x[i]);
    }
    float gates[kKdaDim];
    Sigmoid(out, kKdaDim, gates);
    Multiply(out, gates, kKdaDim, out);
  }

  static void SetLength(float* x, float length) {
    Affine(x, length / std::sqrt(SumOfSquares(x, kKdaDim) + KdaOp::kLengthEpsilon), 0, kKdaDim, x);
  }

  void WriteOutput(int row, float* result) const {
    const int64_t at = int64_t{row} * op_.heads + head_;
    const float inverse_rms = InverseRms(SumOfSquares(result, kKdaDim), kKdaDim, op_.epsilon);
    float gates[kKdaDim];
    Widen(Line(op_.gates, at, kKdaDim), 1, kKdaDim, gates);
    Sigmoid(gates, kKdaDim, gates);
    Multiply(result, op_.norm, kKdaDim, result);
    Multiply(result, gates, kKdaDim, result);
    Narrow(result, inverse_rms, kKdaDim, Line(op_.out, at, kKdaDim));
  }

  const KdaOp& op_;
  int row_;
  int head_;
};

void CachePool(const PoolIndexKeysOp& op, int row) {
  const int first = op.rows.position[row] + 1 - kIndexPool;
  float keys[kIndexPool][kIndexDim];
  float gates[kIndexPool][kIndexDim];
  for (int i = 0; i < kIndexPool; ++i) {
    const Bf16* line = op.recent.At(op.rows, row, first + i);
    Widen(line, 1, kIndexDim, keys[i]);
    NormIndexKey(op.k_norm, op.k_norm_bias, keys[i]);
    Widen(line + kIndexDim, 1, kIndexDim, gates[i]);
    AddScaled(Line(op.position_bias, i, kIndexDim), 1, kIndexDim, gates[i]);
  }
  float pooled[kIndexDim] = {};
  for (int channel = 0; channel < kIndexDim; ++channel) {
    float peak = -INFINITY;
    for (const float* gate : gates) peak = std::max(peak, gate[channel]);
    float total = 0;
    for (int i = 0; i < kIndexPool; ++i) {
      const float weight = std::exp(gates[i][channel] - peak);
      pooled[channel] += weight * keys[i][channel];
      total += weight;
    }
    pooled[channel] /= total;
  }
  for (int i = 0; i < kIndexPool; ++i)
    WriteIndexKey(op.cache, op.page_table.Locate(op.rows.slot[row], first + i), pooled);
}

}  // namespace

void Execute(Context& /*context*/, const KeepRowsOp& op) {
  const RecentRows& recent = op.recent;
  for (int row = 0; row < op.rows.count; ++row) {
    if (!op.Keeps(row)) continue;
    std::copy_n(Line(recent.pass, row, recent.width), recent.width,
                recent.Kept(op.rows.slot[row], op.rows.position[row]));
  }
}

void Execute(Context& context, const KdaOp& op) {
  int32_t* const starts = context.workspace.live_rows.Take(op.rows.count);
  int sequences = 0;
  for (int row = 0; row < op.rows.count; ++row) {
    if (op.StartsSequence(row)) starts[sequences++] = row;
  }
  const int64_t cycles = int64_t{kKdaDim} * kKdaDim * (1 + op.rows.count / std::max(sequences, 1));
  context.pool.For(sequences * op.heads, cycles,
                   [&](int task, int /*thread*/) { KdaHead(op, starts[task / op.heads], task % op.heads).Run(); });
}

void Execute(Context& context, const PoolIndexKeysOp& op) {
  context.pool.For(op.rows.count, 4'000, [&](int row, int /*thread*/) {
    if (op.CompletesPool(row)) CachePool(op, row);
  });
}

}  // namespace winnow::cpu
