#include "device/sampling_reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

namespace winnow::test {
namespace {

constexpr double kRemoved = -std::numeric_limits<double>::infinity();
constexpr int kChainStride = 8;

double Noise(uint64_t key, int token) {
  // The uniform variable is defined in FP32.
  const double uniform = (static_cast<float>(RandomBits(key, token) >> 1) + 0.5F) * 0x1.fffffcp-32F;
  return -std::log(-std::log1p(-uniform));
}

void Reserve(Device& device, int lines, int vocabulary) {
  Workload workload = kSmallWorkload;
  workload.rows = workload.logit_rows = lines;
  workload.vocabulary = vocabulary;
  device.ReserveWorkspace(workload);
}

}  // namespace

Floats RandomLogits(int count, float deviation, uint64_t key) {
  Floats logits(count);
  // Two draws, since one takes only about a thousand values.
  for (int t = 0; t < count; ++t) logits[t] = deviation * (RandomNormal(key, t) + 0.01F * RandomNormal(~key, t));
  return logits;
}

std::vector<double> SurvivingLogits(const Draw& draw) {
  const Sampling& sampling = draw.sampling;
  std::vector<double> z(draw.logits.begin(), draw.logits.end());
  for (const auto& [token, bias] : draw.biases) z[token] += bias;
  for (size_t t = 0; t < z.size(); ++t) {
    const int entry = draw.counts.empty() ? 0 : draw.counts[t];
    const auto generated = std::min<int64_t>(entry % kInPrompt + std::ranges::count(draw.drafts, t), kMaxCount);
    if (entry >= kInPrompt || generated > 0) z[t] *= std::pow(sampling.repetition_penalty, z[t] > 0 ? -1.0 : 1.0);
    if (generated > 0) z[t] -= sampling.frequency_penalty * static_cast<double>(generated) + sampling.presence_penalty;
    if (sampling.temperature > 0) z[t] /= sampling.temperature;
    if (!draw.allowed.empty() && !draw.allowed[t]) z[t] = kRemoved;
  }

  std::vector<double> sorted = z;
  std::ranges::sort(sorted, std::greater());
  const auto keep_from = [&](double low) { std::erase_if(sorted, [low](double value) { return value < low; }); };
  const double peak = sorted.front();
  keep_from(sampling.temperature == 0 ? peak : peak + std::log(sampling.min_p));
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(sorted)) keep_from(sorted[sampling.top_k - 1]);
  if (sampling.top_p < 1) {
    double total = 0;
    for (const double value : sorted) total += std::exp(value - peak);
    size_t last = 0;
    for (double held = 1; held < sampling.top_p * total; held += std::exp(sorted[last] - peak)) ++last;
    keep_from(sorted[last]);
  }
  std::ranges::replace_if(z, [&](double value) { return value < sorted.back(); }, kRemoved);
  return z;
}

testing::AssertionResult WinsGumbelMax(const Draw& draw, const std::vector<double>& z, int token) {
  const bool greedy = draw.sampling.temperature == 0;
  const uint64_t key = DeriveKey(draw.sampling.key, draw.Predicted());
  const auto score = [&](int t) { return greedy || z[t] == kRemoved ? z[t] : z[t] + Noise(key, t); };
  int best = 0;
  double best_score = score(0);
  for (int t = 1; t < std::ssize(z); ++t) {
    if (const double candidate = score(t); candidate > best_score) {
      best = t;
      best_score = candidate;
    }
  }
  if (token == best) return testing::AssertionSuccess();
  const double gap = token >= 0 && token < std::ssize(z) ? best_score - score(token) : -kRemoved;
  if (!greedy && gap < 1e-5) return testing::AssertionSuccess();  // A few steps of FP32 near 20.
  return testing::AssertionFailure() << "sampled " << token << " for " << best << ", which leads by " << gap;
}

static Ints ExpectSameFromSlices(Device& device, SampleOp op, const Ints& expected) {
  constexpr int kSlices = 3;
  const int slice = RoundUp(CeilDiv(op.sequences.vocabulary, kSlices), 64);
  const int parts = CeilDiv(slice, kPartialSampleTokens);
  const Array<PartialSample> partial_samples(device, static_cast<size_t>(op.count) * kSlices * parts, "the proposals");
  const Array<int32_t> undecided(device, op.count, "the undecided lines");
  const Array tokens(device, Ints(op.count, -2), "the elected tokens");
  op.tokens = tokens.data();
  for (int i = 0; i < kSlices; ++i) {
    device.Run(PartialSampleOp{op, i * slice, std::min((i + 1) * slice, op.sequences.vocabulary), parts,
                               partial_samples.data() + ptrdiff_t{i} * parts, kSlices * parts});
  }
  device.Run(ReduceSamplesOp{op, partial_samples.data(), kSlices * parts, undecided.data()});

  // Decided lines are never gathered, so the last step must not read them.
  Floats logits(static_cast<size_t>(op.count) * op.sequences.vocabulary);
  device.Download(logits.data(), op.logits, logits.size() * sizeof(float));
  Ints left = undecided.Read();
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = left[i / op.sequences.vocabulary] != 0 ? logits[i] : NAN;
  const Array gathered(device, logits);
  op.logits = gathered.data();
  op.wanted = undecided.data();
  device.Run(op);
  EXPECT_EQ(tokens.Read(), expected) << "when the vocabulary is sliced";
  return left;
}

Ints Sample(Device& device, const std::vector<Draw>& draws, int ahead, Ints* undecided) {
  const int count = static_cast<int>(draws.size());
  const size_t vocabulary = draws[0].logits.size();
  const size_t words = CeilDiv(vocabulary, size_t{32});
  Reserve(device, count, static_cast<int>(vocabulary));

  Floats logits;
  Ints slots(count);
  Ints positions(count);
  Ints index;
  Ints mask_index;
  std::vector<uint32_t> masks(words);
  std::vector<SequenceState> states;
  Ints chains(draws.size() * kChainStride, 1);  // Token 1 is the newest, and every draft that must not count.
  auto counts = Poisoned<uint16_t>(count * vocabulary);
  auto biases = Poisoned<TokenBias>(draws.size() * kMaxBiases);
  for (int line = 0; line < count; ++line) {
    const Draw& draw = draws[line];
    const int row = (line + 1) % count;
    logits.insert(logits.end(), draw.logits.begin(), draw.logits.end());
    index.push_back(row);
    slots[row] = draw.dead ? -1 : line;
    positions[row] = draw.Predicted() - ahead;
    states.push_back({.position = draw.position, .limit = draw.position + 100, .sampling = draw.sampling});
    for (const auto& [token, bias] : draw.biases) biases[line * kMaxBiases + states.back().biases++] = {token, bias};
    std::ranges::copy(draw.drafts, &chains[line * kChainStride + 1]);
    if (draw.sampling.Penalized()) {
      std::fill_n(&counts[line * vocabulary], vocabulary, 0);
      std::ranges::copy(draw.counts, &counts[line * vocabulary]);
    }
    mask_index.push_back(draw.allowed.empty() ? -1 : static_cast<int>(masks.size() / words));
    if (!draw.allowed.empty()) masks.resize(masks.size() + words, ~0U);  // The bits past the vocabulary stay set.
    for (size_t t = 0; t < draw.allowed.size(); ++t) {
      if (!draw.allowed[t]) masks[masks.size() - words + t / 32] &= ~(1U << t % 32);
    }
  }

  const Array logits_array(device, logits);
  const RowArrays rows(device, slots, positions);
  const Array index_array(device, index);
  const Array states_array(device, states);
  const Array chains_array(device, chains);
  const Array counts_array(device, counts);
  const Array biases_array(device, biases);
  const Array mask_index_array(device, mask_index);
  const Array masks_array(device, masks);
  const Array tokens(device, Ints(count, -2), "the tokens");
  const Sequences sequences{.states = states_array.data(),
                            .chains = chains_array.data(),
                            .chain_stride = kChainStride,
                            .counts = counts_array.data(),
                            .vocabulary = static_cast<int>(vocabulary),
                            .biases = biases_array.data()};
  const SampleOp op{count,     logits_array.data(),     rows.view(),        index_array.data(), ahead,
                    sequences, mask_index_array.data(), masks_array.data(), tokens.data()};
  device.Run(op);
  const Ints left = ExpectSameFromSlices(device, op, tokens.Read());
  if (undecided != nullptr) *undecided = left;
  EXPECT_TRUE(logits_array.Read() == logits || std::ranges::any_of(logits, [](float v) { return std::isnan(v); }))
      << "sampling changed the logits, which LogprobsOp reads after it";
  return tokens.Read();
}

Ints SamplePositions(Device& device, const Draw& draw, int count) {
  constexpr int kBatch = 250;
  const int vocabulary = static_cast<int>(draw.logits.size());
  const int lines = std::min(count, kBatch);
  Reserve(device, lines, vocabulary);
  Floats logits;
  for (int line = 0; line < lines; ++line) logits.insert(logits.end(), draw.logits.begin(), draw.logits.end());
  Ints positions(count);
  for (int i = 0; i < count; ++i) positions[i] = draw.position + i;

  const Array logits_array(device, logits);
  const RowArrays rows(device, Ints(count, 0), positions);
  const Array states(device, std::vector<SequenceState>{{.sampling = draw.sampling}});
  const Array<int32_t> chain(device, kChainStride);
  const Array<uint16_t> counts(device, vocabulary);
  const Array<int32_t> tokens(device, count, "the tokens");
  for (int first = 0; first < count; first += lines) {
    const int batch = std::min(lines, count - first);
    device.Run(SampleOp{.count = batch,
                        .logits = logits_array.data(),
                        .rows = {batch, rows.slot.data(), rows.position.data() + first, rows.token.data()},
                        .sequences = {states.data(), chain.data(), kChainStride, counts.data(), vocabulary},
                        .tokens = tokens.data() + first});
  }
  return tokens.Read();
}

}  // namespace winnow::test
