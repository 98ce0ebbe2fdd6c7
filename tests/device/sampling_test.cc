#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "device/largest.h"
#include "device/sampling_reference.h"

namespace winnow::test {
namespace {

constexpr int kGlmVocabulary = 154880;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::string DescribeSampling(const Sampling& s) {
  return fmt::format("temperature {} top_k {} top_p {} min_p {}", s.temperature, s.top_k, s.top_p, s.min_p);
}

class Sampler : public DeviceTest {
 protected:
  static void ExpectReferenceWinners(const std::vector<Draw>& draws, int ahead = 1) {
    const Ints tokens = Sample(device(), draws, ahead);
    for (size_t i = 0, failures = 0; i < draws.size() && failures < 3; ++i) {
      const testing::AssertionResult wins = WinsGumbelMax(draws[i], SurvivingLogits(draws[i]), tokens[i]);
      EXPECT_TRUE(wins) << "line " << i << " of " << draws[i].logits.size() << " logits, "
                        << DescribeSampling(draws[i].sampling);
      failures += wins ? 0 : 1;
    }
  }

  static std::set<int> Support(const Floats& logits, const Sampling& sampling) {
    const Ints tokens = SamplePositions(device(), {logits, sampling}, 500);
    return {tokens.begin(), tokens.end()};
  }

  // Every kind of filter, alone and together, on flat and peaked lines.
  static std::vector<Draw> FilteredDraws(int vocabulary, int repeats) {
    const Sampling settings[] = {{.temperature = 0},
                                 {.temperature = 1},
                                 {.temperature = 0.7F, .top_k = 1},
                                 {.temperature = 1, .top_k = 20},
                                 {.temperature = 1.5F, .top_k = vocabulary / 2},
                                 {.temperature = 1, .top_k = vocabulary + 5},
                                 {.temperature = 1, .top_p = 0.95F},
                                 {.temperature = 0.6F, .top_p = 0.3F},
                                 {.temperature = 1, .min_p = 0.2F},
                                 {.temperature = 2, .top_k = 30, .top_p = 0.6F},
                                 {.temperature = 1, .top_k = vocabulary / 3, .top_p = 0.5F, .min_p = 0.05F}};
    std::vector<Draw> draws;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      for (const float deviation : {0.05F, 4.0F}) {
        for (Sampling sampling : settings) {
          sampling.key = DeriveKey(1, draws.size());
          draws.push_back({RandomLogits(vocabulary, deviation, sampling.key), sampling, repeat * 100'000});
        }
      }
    }
    return draws;
  }

  // The noise decides who is tested. The token with the most noise is made the last that stays, or the first that
  // goes, among logits so close together that it wins if it can.
  static void ExpectExactEdge(int vocabulary, int kept, bool by_probability) {
    std::vector<Draw> draws;
    for (const int rank : {kept - 1, kept}) {
      Draw draw{Floats(vocabulary), {.key = 5, .temperature = 1}};
      const auto flat = static_cast<size_t>(Sample(device(), {draw})[0]);
      double total = 0;
      double held = 0;
      for (int r = 0; r < vocabulary; ++r) {
        const float logit = -0x1p-22F * static_cast<float>(r);
        draw.logits[(flat + vocabulary + r - rank) % vocabulary] = logit;
        total += std::exp(logit);
        held += std::exp(logit) * (r < kept - 1 ? 1 : r == kept - 1 ? 0.5 : 0);
      }
      if (by_probability) {
        draw.sampling.top_p = static_cast<float>(held / total);
      } else {
        draw.sampling.top_k = kept;
      }
      EXPECT_EQ(WinsGumbelMax(draw, SurvivingLogits(draw), static_cast<int>(flat)), rank < kept) << "the test is blunt";
      draws.push_back(draw);
    }
    ExpectReferenceWinners(draws);
  }
};
WINNOW_TEST_ON_EACH_DEVICE(Sampler);

TEST_P(Sampler, GreedyTakesTheLowestIdOfATie) {
  std::vector<Draw> draws(4, {Floats(5003, -3)});
  draws[1].logits[4100] = draws[1].logits[77] = draws[1].logits[5002] = 2;
  draws[2].logits[5002] = -2;
  draws[3].logits[9] = -0.0F;
  draws[3].logits[3000] = 0.0F;
  EXPECT_EQ(Sample(device(), draws), (Ints{0, 77, 5002, 9}));
}

TEST_P(Sampler, FailsOnlyTheLinesThatCannotBeSampled) {
  for (const float temperature : {0.0F, 1.0F}) {
    Draw good{Floats(1001, 0), {.temperature = temperature, .top_p = 0.9F}};
    good.logits[500] = 50;
    std::vector<Draw> draws(7, good);
    draws[1].logits[1000] = std::nanf("");
    draws[2].logits[3] = kInfinity;
    draws[3].logits[64] = -kInfinity;
    draws[4].allowed.assign(1001, false);
    draws[5].dead = true;
    EXPECT_EQ(Sample(device(), draws), (Ints{500, -1, -1, -1, -1, -1, 500})) << "temperature " << temperature;
  }
}

TEST_P(Sampler, MatchesAReferenceGumbelMax) {
  for (const int vocabulary : {7, 1001, 4099}) ExpectReferenceWinners(FilteredDraws(vocabulary, 8));
}

TEST_P(Sampler, MatchesAReferenceGumbelMaxOnALargeVocabulary) {
  ExpectReferenceWinners(FilteredDraws(kGlmVocabulary, 1));
}

TEST_P(Sampler, DecidesFromProposalsUnlessTopPMayRemoveTheDraw) {
  std::vector<Draw> draws(200);
  for (uint64_t key = 0; key < draws.size(); ++key) {
    draws[key] = {RandomLogits(5003, 8, key), {.key = key, .temperature = 1}};
  }
  Ints undecided;
  const Ints untruncated = Sample(device(), draws, 1, &undecided);
  EXPECT_EQ(undecided, Ints(draws.size(), 0));

  for (Draw& draw : draws) draw.sampling.top_p = 0.95F;
  Sample(device(), draws, 1, &undecided);
  for (size_t i = 0; i < draws.size(); ++i) {
    double odds = 0;
    for (const float logit : draws[i].logits) odds += std::exp(logit - draws[i].logits[untruncated[i]]);
    const bool likeliest = draws[i].logits[untruncated[i]] == std::ranges::max(draws[i].logits);
    if (1 / odds < 0.05 || 1 / odds > 0.052) {
      EXPECT_EQ(undecided[i], 1 / odds < 0.05 && !likeliest) << "a probability of " << 1 / odds;
    }
  }
  EXPECT_GT(std::ranges::count(undecided, 1), 0);
}

TEST_P(Sampler, PenalizesThePromptTheOutputAndEarlierDrafts) {
  // Token 2 leads token 3 by 1.
  const auto draw = [](Sampling sampling, uint16_t count, const Ints& drafts, float offset = 0) {
    return Draw{{offset, offset, offset + 4, offset + 3, offset}, sampling, 10, drafts, {0, 0, count, 0, 0}};
  };
  const std::vector<Draw> draws = {
      draw({.repetition_penalty = 1.5F}, 0, {}),
      draw({.repetition_penalty = 1.5F}, kInPrompt, {}),
      draw({.repetition_penalty = 1.5F}, 0, {2}),
      draw({.repetition_penalty = 1.5F}, 1, {}, -10),  // A negative logit is multiplied.
      draw({.presence_penalty = 2}, kInPrompt, {}),    // The prompt does not count as present.
      draw({.presence_penalty = 2}, 0, {4, 2}),
      draw({.presence_penalty = 0.6F}, 3, {2}),  // Presence counts once.
      draw({.frequency_penalty = 0.3F}, kInPrompt | 2, {2, 0}),
      draw({.frequency_penalty = 0.3F}, kInPrompt | 2, {2, 0, 2}),
      draw({.frequency_penalty = 1 / (kMaxCount + 1.5F)}, kMaxCount, {2, 2, 2}),  // The count saturates.
      draw({.presence_penalty = -5}, 0, {}),  // Neither the chain's head nor its later links count.
  };
  EXPECT_EQ(Sample(device(), draws, 1), (Ints{2, 3, 3, 3, 2, 3, 2, 2, 3, 2, 2}));
  EXPECT_EQ(Sample(device(), draws, 2), (Ints{2, 3, 3, 3, 2, 3, 2, 2, 3, 2, 2}));
}

TEST_P(Sampler, AddsBiasesBeforePenalties) {
  const auto draw = [](std::map<int, float> biases, Sampling sampling = {}, const Ints& drafts = {}) {
    return Draw{.logits = {0, 0, 4, 3, 0}, .sampling = sampling, .drafts = drafts, .biases = std::move(biases)};
  };
  const std::vector<Draw> draws = {
      draw({{2, -0.5F}}),
      draw({{2, -1.5F}}),
      draw({{0, 5}, {4, 4.5F}}),
      draw({{0, 5}, {1, -1}, {4, 5.5F}}),
      draw({{0, 7}}, {.repetition_penalty = 2}, {0}),  // It is halved along with the logit.
      draw({{0, 9}}, {.repetition_penalty = 2}, {0}),
  };
  EXPECT_EQ(Sample(device(), draws), (Ints{2, 3, 0, 4, 2, 0}));
}

TEST_P(Sampler, CombinesMasksBiasesPenaltiesAndFilters) {
  constexpr int kVocabulary = 333;
  std::vector<Draw> draws = FilteredDraws(kVocabulary, 6);
  for (size_t i = 0; i < draws.size(); ++i) {
    Draw& draw = draws[i];
    const auto likeliest = static_cast<int>(std::ranges::max_element(draw.logits) - draw.logits.begin());
    draw.position += 5;
    if (i % 3 != 0) {
      draw.sampling.repetition_penalty = 1.3F;
      draw.sampling.presence_penalty = 0.4F;
      draw.sampling.frequency_penalty = -0.11F;
      draw.drafts = {likeliest, 7, likeliest, kVocabulary - 1};
      draw.drafts.resize(i % 5);
      for (int t = 0; t < kVocabulary; ++t) draw.counts.push_back(RandomBits(i, t) & (kInPrompt | 2));
    }
    for (int t = 0; t < kVocabulary && i % 2 == 1; ++t) {
      if (t == likeliest || RandomBits(i + 99, t) % (i % 7 + 1) == 0) draw.biases[t] = 2 * RandomNormal(i, t);
    }
    if (i % 4 < 2) {
      for (int t = 0; t < kVocabulary; ++t) draw.allowed.push_back(RandomBits(~i, t) % 3 == 0);
    }
  }
  ExpectReferenceWinners(draws, 1);
  ExpectReferenceWinners(draws, 2);
}

TEST_P(Sampler, KeepsExactlyTheStatedTokens) {
  Floats logits;
  for (const float probability : {0.1F, 0.3F, 0.05F, 0.15F, 0.25F, 0.15F}) logits.push_back(std::log(probability));
  using Set = std::set<int>;
  EXPECT_EQ(Support(logits, {.temperature = 1}), (Set{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_k = 2}), (Set{1, 4}));
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_k = 3}), (Set{1, 3, 4, 5}));  // Equal values stay together.
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_p = 1e-6F}), (Set{1}));
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_p = 0.54F}), (Set{1, 4}));
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_p = 0.56F}), (Set{1, 3, 4, 5}));
  EXPECT_EQ(Support(logits, {.temperature = 0.5F, .top_p = 0.7F}), (Set{1, 4}));  // After the temperature: 0.726.
  EXPECT_EQ(Support(logits, {.temperature = 1, .min_p = 0.3F}), (Set{0, 1, 3, 4, 5}));
  EXPECT_EQ(Support(logits, {.temperature = 1, .min_p = 1}), (Set{1}));
  // Top-p is a share of what the others leave: 0.3 / 0.55, and 0.55 / 0.85.
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_k = 2, .top_p = 0.5F}), (Set{1}));
  EXPECT_EQ(Support(logits, {.temperature = 1, .top_p = 0.6F, .min_p = 0.4F}), (Set{1, 4}));
  EXPECT_EQ(Support(Floats(5, 1), {.temperature = 1, .top_k = 1, .top_p = 0.1F}), (Set{0, 1, 2, 3, 4}));
}

TEST_P(Sampler, CutsAFlatDistributionAtTheExactToken) {
  for (const bool by_probability : {false, true}) {
    SCOPED_TRACE(by_probability ? "top-p" : "top-k");
    ExpectExactEdge(1001, 700, by_probability);
    ExpectExactEdge(kGlmVocabulary, 50, by_probability);
    ExpectExactEdge(kGlmVocabulary, 100'000, by_probability);
  }
}

TEST_P(Sampler, FollowsTheDistribution) {
  constexpr int kDraws = 20'000;
  for (const Sampling sampling :
       {Sampling{.key = 1, .temperature = 1.3F}, {.key = 2, .temperature = 0.8F, .top_p = 0.9F}}) {
    const Draw draw{RandomLogits(41, 1.2F, 3), sampling};
    std::vector<double> expected = SurvivingLogits(draw);
    for (double& value : expected) value = std::exp(value);
    const double total = std::accumulate(expected.begin(), expected.end(), 0.0);
    const Ints tokens = SamplePositions(device(), draw, kDraws);

    double chi_square = 0;
    double freedom = -1;
    int64_t counted = 0;
    for (size_t t = 0; t < expected.size(); ++t) {
      if (expected[t] == 0) continue;
      const double mean = kDraws * expected[t] / total;
      const int64_t seen = std::ranges::count(tokens, t);
      chi_square += std::pow(static_cast<double>(seen) - mean, 2) / mean;
      counted += seen;
      ++freedom;
    }
    EXPECT_EQ(counted, kDraws) << DescribeSampling(sampling);
    EXPECT_LT(chi_square, freedom + 4 * std::sqrt(2 * freedom)) << DescribeSampling(sampling);  // Four deviations.
  }
}

using Logprobs = DeviceTest;
WINNOW_TEST_ON_EACH_DEVICE(Logprobs);

// The given token, then the likeliest in order of id.
std::vector<std::pair<int, double>> ReferenceLogprobs(const Floats& logits, int token, int listed) {
  Ints ids = Largest({logits.begin(), logits.end()}, listed);
  ids.insert(ids.begin(), token);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  std::vector<std::pair<int, double>> entries;
  for (const int id : ids) entries.emplace_back(id, logits[id] - std::log(total));
  return entries;
}

TEST_P(Logprobs, AreTheRawLogSoftmax) {
  constexpr int kStride = 22;
  for (const int vocabulary : {20, 1001, kGlmVocabulary}) {
    Workload workload = kSmallWorkload;
    workload.vocabulary = vocabulary;
    device().ReserveWorkspace(workload);

    const Ints listed = {5, 0, 20, -1};  // By slot.
    const Ints slots = {2, 0, -1, 1, 3, 0};
    const Ints index = {1, 3, 0, 0, 2, 4, 5};
    const Ints tokens = {vocabulary - 1, 0, 3, 11, 1, 1, -1};  // The last three lines are skipped, each for its reason.
    std::vector<Floats> lines;
    Floats logits;
    for (size_t line = 0; line < index.size(); ++line) {
      lines.push_back(RandomLogits(vocabulary, line == 0 ? 0.1F : 5, line));
      for (float& logit : lines.back()) logit = (line == 3 ? std::round(logit / 4) : logit) + 100;
      logits.insert(logits.end(), lines.back().begin(), lines.back().end());
    }
    std::vector<SequenceState> states;
    for (const int count : listed)
      states.push_back({.top_logprobs = count, .sampling = {.temperature = 3, .top_k = 2}});

    const Array logits_array(device(), logits);
    const RowArrays rows(device(), slots, Ints(slots.size(), 4));
    const Array index_array(device(), index);
    const Array states_array(device(), states);
    const Array tokens_array(device(), tokens);
    const Array<TokenLogprob> out(device(), index.size() * kStride, "the logprobs");
    device().Run(LogprobsOp{static_cast<int>(index.size()),
                            logits_array.data(),
                            rows.view(),
                            index_array.data(),
                            {.states = states_array.data(), .vocabulary = vocabulary},
                            tokens_array.data(),
                            out.data(),
                            kStride});

    const std::vector<TokenLogprob> actual = out.Read();
    for (size_t line = 0; line < 4; ++line) {
      const auto expected = ReferenceLogprobs(lines[line], tokens[line], listed[slots[index[line]]]);
      for (size_t i = 0; i < expected.size(); ++i) {
        const TokenLogprob entry = actual[line * kStride + i];
        // Two steps of FP32 at the size of the logits.
        if (entry.token == expected[i].first && std::abs(entry.logprob - expected[i].second) <= 0x1p-16) continue;
        ADD_FAILURE() << fmt::format("vocabulary {}, line {}, entry {}: ({}, {}) for ({}, {})", vocabulary, line, i,
                                     entry.token, entry.logprob, expected[i].first, expected[i].second);
        break;
      }
    }
    EXPECT_TRUE(IsPoison(&actual[size_t{4} * kStride], size_t{3} * kStride * sizeof(TokenLogprob)));
  }
}

}  // namespace
}  // namespace winnow::test
