// The command's own tests cannot reach the tolerance without a GPU.
#include "engine/diagnostics/verification.h"

#include <gtest/gtest.h>

#include "engine/harness.h"

namespace winnow::test {
namespace {

TEST(Verification, AToleranceExcusesAnotherPathButNotWrongLogprobs) {
  Engine engine(TinyOptions(DeviceKind::kCpu));
  Request request{.prompt = NoisyPrompt(0, 20), .sampling = {.temperature = 5}, .max_tokens = 8, .logprobs = 0};
  const auto answer = [&](int seed) {
    request.seed = seed;
    const Completion completion = GenerateOne(engine, request);
    Answer result{.tokens = completion.tokens};
    for (const Logprobs& logprobs : completion.logprobs) result.logprobs.push_back(logprobs.chosen.logprob);
    return result;
  };
  const Answer expected = answer(1);
  Answer other = answer(2);
  ASSERT_NE(other.tokens, expected.tokens);

  EXPECT_TRUE(Accept(engine, request, expected, expected, std::nullopt).agrees);
  EXPECT_FALSE(Accept(engine, request, expected, other, std::nullopt).agrees);
  const Verdict excused = Accept(engine, request, expected, other, 0.1);
  EXPECT_TRUE(excused.agrees);
  EXPECT_EQ(excused.mean_error, 0);

  other.logprobs.back() -= 1;
  EXPECT_FALSE(Accept(engine, request, expected, other, 0.1).agrees);
  other = expected;
  other.error = "failed";
  EXPECT_FALSE(Accept(engine, request, expected, other, 0.1).agrees);
}

TEST(Verification, PrefillsPromptsTogetherAndTakesOneFromTheCache) {
  EngineOptions options = TinyOptions(DeviceKind::kCpu);
  options.enable_prefix_caching = true;
  const Verification result = Verify(options, {Seeded(NoisyPrompt(0, 70), {}, 2), Seeded(NoisyPrompt(1, 70), {}, 2),
                                               Seeded(NoisyPrompt(2, 70), {}, 2)});
  std::vector<int> cached;
  for (const Comparison& comparison : result.comparisons) {
    EXPECT_TRUE(comparison.verdict.agrees);
    if (comparison.together) cached.push_back(comparison.answer.cached_tokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 0, kPageTokens}));
}

TEST(Verification, ThePlainestSetUpKeepsTheGivenChunks) {
  EngineOptions options = TinyOptions(DeviceKind::kCpu, 3);
  options.max_num_seqs = 150;
  options.max_num_batched_tokens.reset();
  const Verification result = Verify(options, {Seeded(StoryPrompt(0), {}, 2)});
  EXPECT_EQ(result.plainest.options.max_num_batched_tokens, 150 * 4);
}

}  // namespace
}  // namespace winnow::test
