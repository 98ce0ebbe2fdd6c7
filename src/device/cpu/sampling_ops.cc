#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "device/cpu/ops.h"
#include "device/cpu/search_kernels.h"

namespace winnow::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void ApplyPenalties(const float* logits, const Sequences& sequences, int slot, int predicted, float* out) {
  const SequenceState& state = sequences.states[slot];
  const uint16_t* counts = sequences.Counts(slot);
  PenalizeAll(logits, counts, sequences.vocabulary, state.sampling, out);
  const std::span<const int32_t> drafts(sequences.Chain(slot) + 1, std::max(0, predicted - 1 - state.position));
  for (const int32_t token : drafts) {
    if (token < 0) continue;
    const auto drafted = static_cast<int>(std::count(drafts.begin(), drafts.end(), token));
    out[token] = Penalize(logits[token], state.sampling, counts[token], drafted);
  }
}

int32_t SampleLine(const SampleOp& op, int line, Candidates candidates) {
  const int row = op.index == nullptr ? line : op.index[line];
  const int slot = op.rows.slot[row];
  const int vocabulary = op.sequences.vocabulary;
  const float* logits = Line(op.logits, line, vocabulary);
  if (slot < 0 || !AllFinite(logits, vocabulary)) return -1;

  const Sampling& sampling = op.sequences.states[slot].sampling;
  const int predicted = op.rows.position[row] + op.ahead;
  float* z = candidates.values();
  if (sampling.Penalized()) {
    ApplyPenalties(logits, op.sequences, slot, predicted, z);
    logits = z;
  }
  if (op.mask_index != nullptr && op.mask_index[line] >= 0) {
    ApplyMask(logits, Line(op.masks, op.mask_index[line], CeilDiv(vocabulary, 32)), vocabulary, z);
    logits = z;
  }

  const int likeliest = ArgMax(logits, vocabulary);
  if (logits[likeliest] == -kInfinity) return -1;
  if (sampling.temperature == 0) return likeliest;
  const float peak = logits[likeliest] / sampling.temperature;
  if (!std::isfinite(peak)) return likeliest;  // So low a temperature is greedy.

  Divide(logits, sampling.temperature, vocabulary, z);
  candidates.AssignFrom(z, vocabulary, std::max(peak + std::log(sampling.min_p), std::numeric_limits<float>::lowest()));
  if (sampling.top_k > 0) candidates.KeepTopK(sampling.top_k);
  if (sampling.top_p < 1) candidates.KeepTopP(sampling.top_p, peak);
  AddGumbelNoise(DeriveKey(sampling.key, predicted), candidates.ids(), candidates.size(), z);
  return candidates.ids()[ArgMax(z, candidates.size())];
}

void WriteLogprobs(const LogprobsOp& op, int line, Candidates candidates) {
  const int slot = op.rows.slot[op.index == nullptr ? line : op.index[line]];
  const int token = op.tokens[line];
  if (slot < 0 || token < 0 || op.sequences.states[slot].top_logprobs < 0) return;

  const int vocabulary = op.sequences.vocabulary;
  const float* logits = Line(op.logits, line, vocabulary);
  const float peak = logits[ArgMax(logits, vocabulary)];
  const auto log_sum = static_cast<float>(std::log(MassAround(logits, vocabulary, -kInfinity, peak).above));
  const auto entry = [&](int32_t id) { return TokenLogprob{id, logits[id] - peak - log_sum}; };

  TokenLogprob* out = Line(op.out, line, op.stride);
  out[0] = entry(token);
  const int listed = op.sequences.states[slot].top_logprobs;
  candidates.AssignLargest(logits, vocabulary, listed);
  // NaN logits leave the list short, but its reader still expects valid tokens.
  for (int i = 0; i < listed; ++i) out[1 + i] = entry(i < candidates.size() ? candidates.ids()[i] : token);
}

}  // namespace

void Execute(Context& context, const SampleOp& op) {
  const auto list_of = context.CandidateLists(op.sequences.vocabulary);
  context.pool.For(op.count, int64_t{4} * op.sequences.vocabulary,
                   [&](int line, int thread) { op.tokens[line] = SampleLine(op, line, list_of(thread)); });
}

void Execute(Context& context, const LogprobsOp& op) {
  const auto list_of = context.CandidateLists(op.sequences.vocabulary);
  context.pool.For(op.count, int64_t{2} * op.sequences.vocabulary,
                   [&](int line, int thread) { WriteLogprobs(op, line, list_of(thread)); });
}

}  // namespace winnow::cpu
