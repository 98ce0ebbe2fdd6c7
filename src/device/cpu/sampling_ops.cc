#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "device/cpu/ops.h"
#include "device/cpu/search_kernels.h"

namespace winnow::cpu {
namespace {

// The logits of `count` tokens from `first` on, after their biases, penalties and mask. They are in `spare` if those
// change any.
const float* Adjust(const SampleOp& op, int line, int first, int count, float* spare) {
  const int slot = op.rows.slot[op.Row(line)];
  const SequenceState& state = op.sequences.states[slot];
  const float* raw = Line(op.logits, line, op.sequences.vocabulary) + first;
  const float* logits = raw;
  const TokenBias* biases = state.biases > 0 ? op.sequences.Biases(slot) : nullptr;
  if (biases != nullptr) {
    std::copy_n(raw, count, spare);
    for (const auto& [token, bias] : std::span(biases, state.biases)) {
      if (token >= first && token < first + count) spare[token - first] += bias;
    }
    logits = spare;
  }
  if (state.sampling.Penalized()) {
    const uint16_t* counts = op.sequences.Counts(slot) + first;
    PenalizeAll(logits, counts, count, state.sampling, spare);
    const int predicted = op.rows.position[op.Row(line)] + op.ahead;
    const std::span<const int32_t> drafts(op.sequences.Chain(slot) + 1, std::max(0, predicted - 1 - state.position));
    for (const int32_t token : drafts) {
      const int i = token - first;
      if (i < 0 || i >= count) continue;
      spare[i] = Penalize(raw[i] + FindBias(biases, state.biases, token), state.sampling, counts[i],
                          static_cast<int>(std::ranges::count(drafts, token)));
    }
    logits = spare;
  }
  if (op.mask_index == nullptr || op.mask_index[line] < 0) return logits;
  ApplyMask(logits, Line(op.masks, op.mask_index[line], CeilDiv(op.sequences.vocabulary, 32)) + first / 32, count,
            spare);
  return spare;
}

int32_t SampleLine(const SampleOp& op, int line, Candidates candidates) {
  const int slot = op.rows.slot[op.Row(line)];
  const int vocabulary = op.sequences.vocabulary;
  if (slot < 0 || !AllFinite(Line(op.logits, line, vocabulary), vocabulary)) return -1;

  const Sampling& sampling = op.sequences.states[slot].sampling;
  const int predicted = op.rows.position[op.Row(line)] + op.ahead;
  float* z = candidates.values();
  const float* logits = Adjust(op, line, 0, vocabulary, z);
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

PartialSample Propose(const SampleOp& op, int line, int first, int count) {
  const int slot = op.rows.slot[op.Row(line)];
  if (slot < 0 || count <= 0) return PartialSample::None();
  if (!AllFinite(Line(op.logits, line, op.sequences.vocabulary) + first, count)) return PartialSample::None(kInfinity);

  const Sampling& sampling = op.sequences.states[slot].sampling;
  float z[kPartialSampleTokens];
  Divide(Adjust(op, line, first, count, z), sampling.temperature > 0 ? sampling.temperature : 1, count, z);
  const int likeliest = ArgMax(z, count);
  const float peak = z[likeliest];
  if (!std::isfinite(peak)) return PartialSample::None(peak);
  if (sampling.temperature == 0) return {peak, first + likeliest, peak, peak, 1};

  float scores[kPartialSampleTokens];
  int32_t tokens[kPartialSampleTokens];
  std::copy_n(z, count, scores);
  std::iota(tokens, tokens + count, first);
  AddGumbelNoise(DeriveKey(sampling.key, op.rows.position[op.Row(line)] + op.ahead), tokens, count, scores);
  const int best = ArgMax(scores, count);
  return {scores[best], first + best, z[best], peak, static_cast<float>(MassAround(z, count, -kInfinity, peak).above)};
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
  context.pool.For(op.count, int64_t{4} * op.sequences.vocabulary, [&](int line, int thread) {
    if (op.Wants(line)) op.tokens[line] = SampleLine(op, line, list_of(thread));
  });
}

void Execute(Context& context, const PartialSampleOp& op) {
  context.pool.For(op.sample.count * op.parts, int64_t{4} * kPartialSampleTokens, [&](int task, int /*thread*/) {
    const int first = op.first_token + task % op.parts * kPartialSampleTokens;
    Line(op.partial_samples, task / op.parts, op.stride)[task % op.parts] =
        Propose(op.sample, task / op.parts, first, std::min(kPartialSampleTokens, op.end_token - first));
  });
}

void Execute(Context& context, const LogprobsOp& op) {
  const auto list_of = context.CandidateLists(op.sequences.vocabulary);
  context.pool.For(op.count, int64_t{2} * op.sequences.vocabulary,
                   [&](int line, int thread) { WriteLogprobs(op, line, list_of(thread)); });
}

}  // namespace winnow::cpu
