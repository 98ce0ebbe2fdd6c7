#pragma once

#include <cmath>
#include <cstdint>

#include "base/random.h"
#include "device/tensors.h"

// Sampling, acceptance and the state that they keep on the device, which is what lets the host queue a step before it
// has seen the last one's tokens. The bookkeeping is written here once, and each device only loops over it.
namespace winnow {

struct Sampling {
  uint64_t key = 0;       // From the request's seed and the choice's index.
  float temperature = 0;  // 0 is greedy.
  int32_t top_k = 0;      // 0 is off.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;

  WINNOW_PORTABLE bool Penalized() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// The host writes this when it gives a sequence a slot. From then on it belongs to the device.
struct SequenceState {
  int32_t position = 0;       // Of the newest token, which is in no cache yet. At first, the prompt's last.
  int32_t limit = 0;          // Rows at this position and beyond are dead, so they need no page.
  int32_t top_logprobs = -1;  // How many alternatives LogprobsOp lists; -1 for no logprobs at all.
  int32_t streak = -1;        // Drafts that chance has accepted in this round; -1 unless acceptance is synthetic.
  int32_t biases = 0;         // Its entries in Sequences::biases.
  Sampling sampling;
};

struct TokenBias {
  int32_t token;
  float bias;
};

inline constexpr int kMaxBiases = 1024;

// What `count` entries, in order of token, add to this token's logit.
WINNOW_PORTABLE float FindBias(const TokenBias* biases, int count, int token) {
  while (count > 1) {
    const int half = count / 2;
    if (biases[half].token <= token) biases += half;
    count -= half;
  }
  return count == 1 && biases->token == token ? biases->bias : 0;
}

// An entry of Sequences::counts: a flag for the prompt, and how often the token was generated, which saturates.
inline constexpr uint16_t kInPrompt = 0x8000;
inline constexpr uint16_t kMaxCount = 0x7FFF;

struct Sequences {
  SequenceState* states = nullptr;  // [slots]
  int32_t* chains = nullptr;        // [slots, chain_stride] The token at `position`, then its drafts.
  int chain_stride = 0;
  uint16_t* counts = nullptr;  // [slots, vocabulary] Written and read only for penalised sequences.
  int vocabulary = 0;
  float* chances = nullptr;     // [chain_stride - 1] Of synthetic acceptance, after each streak.
  TokenBias* biases = nullptr;  // [slots, kMaxBiases]

  WINNOW_PORTABLE int32_t* Chain(int slot) const { return chains + int64_t{slot} * chain_stride; }
  WINNOW_PORTABLE uint16_t* Counts(int slot) const { return counts + int64_t{slot} * vocabulary; }
  WINNOW_PORTABLE TokenBias* Biases(int slot) const { return biases + int64_t{slot} * kMaxBiases; }
};

// The host names link j of a sequence's chain by this position, since it cannot know the real one yet.
WINNOW_PORTABLE constexpr int32_t ChainIndex(int link) { return -1 - link; }

// Fills in the position and token of each row that names a link, and kills the rows past their sequence's limit.
struct PrepareInputsOp {
  Rows rows;
  Sequences sequences;

  WINNOW_PORTABLE void Run(int row) const {
    const int slot = rows.slot[row];
    if (slot < 0 || rows.position[row] >= 0) return;
    const int link = -1 - rows.position[row];
    rows.position[row] = sequences.states[slot].position + link;
    rows.token[row] = sequences.Chain(slot)[link];
    if (rows.position[row] >= sequences.states[slot].limit || rows.token[row] < 0) {
      rows.slot[row] = -1;
      rows.token[row] = -1;
    }
  }
};

// `count` is an entry of Sequences::counts, and `drafted` how often the token is among the drafts before this one.
WINNOW_PORTABLE float Penalize(float logit, const Sampling& sampling, uint16_t count, int drafted) {
  if (count == 0 && drafted == 0) return logit;
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  const int total = (count & kMaxCount) + drafted;
  if (total == 0) return logit;
  const auto generated = static_cast<float>(total < kMaxCount ? total : kMaxCount);
  return logit - sampling.frequency_penalty * generated - sampling.presence_penalty;
}

// `key` is DeriveKey(sampling.key, the position being predicted). The uniform variable is measured from 1, where
// floats are dense, because that end decides how often rare tokens win.
WINNOW_PORTABLE float GumbelNoise(uint64_t key, int token) {
  const float uniform = (static_cast<float>(RandomBits(key, token) >> 1) + 0.5F) * 0x1.fffffcp-32F;
  return -logf(-log1pf(-uniform));
}

// Draws a token for each line of logits, by Gumbel-max. In order:
//  1. Masked tokens are removed and biases added. Then penalties are applied as if the drafts before the predicted
//     position had been generated. Those are Chain(slot)[1 .. predicted - 1 - state.position].
//  2. At temperature 0 the largest wins. Otherwise z = logit / temperature, and a token stays if
//  3. z >= max z + ln(min_p); then if fewer than top_k are larger; then if the larger ones hold less than top_p of the
//     probability that is left. So equal values stay or go together.
//  4. The largest z + GumbelNoise wins. The lower id wins every tie.
// The token is -1 for a dead row, where a logit is not finite, and where the mask allows nothing.
struct SampleOp {
  int count = 0;
  const float* logits = nullptr;  // [count, vocabulary]
  Rows rows;
  const int32_t* index = nullptr;  // [count] The row of each line. Null means 0, 1, 2...
  int ahead = 1;                   // A row predicts its position + ahead: 1 for the target, 2 for a draft.
  Sequences sequences;
  const int32_t* mask_index = nullptr;  // [count] A line of `masks`, or -1. Null means no masks.
  const uint32_t* masks = nullptr;      // [.., ceil(vocabulary / 32)] Bit t % 32 of word t / 32 allows token t.
  int32_t* tokens = nullptr;            // [count]
  const int32_t* wanted = nullptr;      // [count] Lines with a 0 here keep their token. Null means all are wanted.

  WINNOW_PORTABLE int Row(int line) const { return index != nullptr ? index[line] : line; }
  WINNOW_PORTABLE bool Wants(int line) const { return wanted == nullptr || wanted[line] != 0; }
};

// The draw of a SampleOp from some of the tokens, without truncation.
struct alignas(8) PartialSample {
  float score;  // z + GumbelNoise, or at temperature 0 the logit.
  int32_t token;
  float z;
  float peak;  // The largest z. It is +infinity if a logit is not finite.
  float mass;  // The sum of exp(z - peak).

  WINNOW_PORTABLE static PartialSample None(float peak = -INFINITY) {
    return {-INFINITY, INT32_MAX, -INFINITY, peak, 0};
  }

  WINNOW_PORTABLE bool Beats(const PartialSample& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }

  WINNOW_PORTABLE PartialSample Join(const PartialSample& other) const {
    PartialSample joined = Beats(other) ? *this : other;
    joined.peak = fmaxf(peak, other.peak);
    joined.mass = MassBelow(joined.peak) + other.MassBelow(joined.peak);
    return joined;
  }

  WINNOW_PORTABLE float MassBelow(float top) const { return peak == top ? mass : mass * expf(peak - top); }

  // For a draw from all tokens: whether it is so likely that truncation cannot remove it, as most are.
  WINNOW_PORTABLE bool SurelyStays(const Sampling& sampling) const {
    if (!(fabsf(peak) < INFINITY)) return false;
    if (sampling.temperature == 0 || z == peak) return true;
    // Fewer than 1 / share tokens are larger, and they hold at most 1 - share. The margins cover every rounding.
    const float relative = 0.99F * expf(z - peak);
    const float share = relative / mass;
    return relative >= sampling.min_p && (sampling.top_k == 0 || share * static_cast<float>(sampling.top_k) >= 1) &&
           (sampling.top_p >= 1 || share > 1.001F - sampling.top_p);
  }
};

inline constexpr int kPartialSampleTokens = 2048;

// Sampling starts so where a rank has only some of the logits: it proposes a token from each kPartialSampleTokens of
// them.
struct PartialSampleOp {
  SampleOp sample;
  int first_token = 0;  // A multiple of 64.
  int end_token = 0;
  int parts = 0;                             // Enough for those tokens. Any more propose nothing.
  PartialSample* partial_samples = nullptr;  // [count, stride]
  int stride = 0;
};

// Takes the best of all ranks' proposals, which is SampleOp's token if it surely stays. The other lines are left
// undecided, as are those whose logprobs are wanted.
struct ReduceSamplesOp {
  SampleOp sample;
  const PartialSample* partial_samples = nullptr;  // [count, stride]
  int stride = 0;
  int32_t* undecided = nullptr;  // [count]

  // The best of every `step`-th proposal.
  WINNOW_PORTABLE PartialSample Best(int line, int first = 0, int step = 1) const {
    PartialSample best = PartialSample::None();
    for (int i = first; i < stride; i += step) best = best.Join(partial_samples[int64_t{line} * stride + i]);
    return best;
  }

  WINNOW_PORTABLE void Decide(int line, const PartialSample& best) const {
    const int slot = sample.rows.slot[sample.Row(line)];
    sample.tokens[line] = -1;
    undecided[line] = 0;
    if (slot < 0) return;
    const SequenceState& state = sample.sequences.states[slot];
    sample.tokens[line] = best.token;
    undecided[line] = (sample.ahead == 1 && state.top_logprobs >= 0) || !best.SurelyStays(state.sampling) ? 1 : 0;
  }
};

struct TokenLogprob {
  int32_t token;
  float logprob;
};

// The log-softmax of the raw logits at a given token, and at the likeliest ones. Nothing is written for a dead row,
// for a negative token, or where the sequence's top_logprobs is negative.
struct LogprobsOp {
  int count = 0;
  const float* logits = nullptr;  // [count, vocabulary]
  Rows rows;
  const int32_t* index = nullptr;  // [count] The row of each line. Null means 0, 1, 2...
  Sequences sequences;
  const int32_t* tokens = nullptr;  // [count]
  TokenLogprob* out = nullptr;      // [count, stride] The given token, then the top_logprobs likeliest in order of id.
  int stride = 0;                   // Above every top_logprobs, which is at most the vocabulary.
};

// The consecutive rows of one sequence that sample in this step: its chain, or the last row of its prompt.
struct SampledRun {
  int32_t first_row = 0;
  int32_t first_sample = 0;
  int32_t length = 0;
};

// Synthetic acceptance: makes a sample equal to the draft at `position`, or unequal, by chance. Either may be -1.
WINNOW_PORTABLE int32_t SyntheticSample(const Sequences& sequences, int slot, int position, int32_t sample,
                                        int32_t draft) {
  SequenceState& state = sequences.states[slot];
  const int streak = state.streak;
  state.streak = 0;
  if (sample < 0 || draft < 0) return sample;
  const uint32_t bits = RandomBits(DeriveKey(state.sampling.key, position), sequences.vocabulary);  // No token's noise.
  if (static_cast<float>(bits >> 8) * 0x1p-24F < sequences.chances[streak]) {
    state.streak = (streak + 1) % (sequences.chain_stride - 1);
    return draft;
  }
  return sample == draft ? (draft + 1) % sequences.vocabulary : sample;
}

// Accepts each run's drafts while they equal the samples, and moves the sequence past what it emits. It leaves the rows
// as the MTP layer needs them: rejected ones are dead, and the others have their following token in `next_token`.
struct AcceptOp {
  int count = 0;
  const SampledRun* runs = nullptr;  // [count]
  Rows rows;
  int32_t* samples = nullptr;
  Sequences sequences;
  int32_t* next_token = nullptr;  // [rows] The host fills it for rows that do not sample, and with a wave's next draft.
  int32_t* emitted = nullptr;     // [count] How many samples stand. A last one of -1 has ended the sequence.
  Rows draft_rows;                // [count] Each run's last standing row, from which drafting starts.
  int32_t* draft_row_index = nullptr;  // [count] Its index in `rows`, or -1.

  WINNOW_PORTABLE void Run(int i) const {
    const SampledRun run = runs[i];
    const int slot = rows.slot[run.first_row];
    emitted[i] = 0;
    draft_rows.slot[i] = draft_rows.token[i] = draft_row_index[i] = -1;
    if (slot < 0) return;

    SequenceState& state = sequences.states[slot];
    int standing = 0;
    int32_t token = -1;
    for (int j = 0; j < run.length; ++j) {
      const int row = run.first_row + j;
      if (j > 0 && (standing < j || rows.token[row] != token)) rows.slot[row] = -1;
      if (rows.slot[row] < 0) continue;
      int32_t& sample = samples[run.first_sample + j];
      if (state.streak >= 0) {
        const int32_t draft = j + 1 < run.length ? rows.token[row + 1] : next_token[row];
        sample = SyntheticSample(sequences, slot, rows.position[row] + 1, sample, draft);
      }
      token = next_token[row] = sample;
      ++standing;
      if (token < 0) {
        rows.slot[row] = -1;
      } else if (state.sampling.Penalized() && (sequences.Counts(slot)[token] & kMaxCount) < kMaxCount) {
        ++sequences.Counts(slot)[token];
      }
    }
    emitted[i] = standing;
    state.position += standing;
    sequences.Chain(slot)[0] = token;
    if (token < 0) state.limit = 0;
    if (state.position >= state.limit) return;
    draft_rows.slot[i] = slot;
    draft_rows.position[i] = state.position - 1;
    draft_rows.token[i] = token;
    draft_row_index[i] = run.first_row + standing - 1;
  }
};

// Appends each draft to its chain, and moves its row on for the next draft pass.
struct AppendDraftsOp {
  Rows draft_rows;
  const int32_t* drafts = nullptr;  // [tips.count]
  int link = 1;                     // 1 for the first draft.
  Sequences sequences;

  WINNOW_PORTABLE void Run(int i) const {
    const int slot = draft_rows.slot[i];
    if (slot < 0) return;
    // A draft that could not be sampled is only a wrong guess.
    sequences.Chain(slot)[link] = draft_rows.token[i] = drafts[i] < 0 ? 0 : drafts[i];
    ++draft_rows.position[i];
    if (draft_rows.position[i] + 2 >= sequences.states[slot].limit) draft_rows.slot[i] = -1;
  }
};

}  // namespace winnow
