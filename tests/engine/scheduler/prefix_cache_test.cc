// A hit changes nothing but the rows that run: not the tokens, the logprobs or the drafts.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>
#include <tuple>

#include "base/file.h"
#include "engine/harness.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

Request Seeded(Tokens prompt, int max_tokens) {
  return {.prompt = std::move(prompt),
          .sampling = {.temperature = 1, .repetition_penalty = 1.2},
          .seed = 3,
          .max_tokens = max_tokens,
          .ignore_eos = true,
          .logprobs = 1};
}

Tokens Join(Tokens first, size_t length, const Tokens& second) {
  first.resize(std::min(first.size(), length));
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Tokens> Drafts(const Completion& completion) {
  std::vector<Tokens> drafts;
  drafts.reserve(completion.updates.size());
  for (const Update& update : completion.updates) drafts.push_back(update.drafts);
  return drafts;
}

class PrefixCache : public OnEachDevice {
 protected:
  static EngineOptions Cold(int drafts) {
    EngineOptions options = TinyOptions(GetParam(), drafts);
    options.max_model_len = 320;
    options.max_num_seqs = 3;
    return options;
  }

  static EngineOptions Warm(int drafts) {
    EngineOptions options = Cold(drafts);
    options.enable_prefix_caching = true;
    return options;
  }

  static int CachedTokens(Engine& engine, const Request& request) {
    return GenerateOne(engine, request).updates.back().cached_tokens;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(PrefixCache);

TEST_P(PrefixCache, AHitGivesTheColdOutputAndDrafts) {
  for (const int drafts : {0, 3}) {
    Engine cold(Cold(drafts));
    Engine warm(Warm(drafts));
    const auto expect_hit = [&](const Request& request, int cached) {
      SCOPED_TRACE(testing::Message() << drafts << " drafts, prompt of " << request.prompt.size());
      const Completion expected = GenerateOne(cold, request);
      const Completion actual = GenerateOne(warm, request);
      ExpectSameResults({actual}, {expected});
      EXPECT_EQ(Drafts(actual), Drafts(expected));
      EXPECT_EQ(actual.updates.back().cached_tokens, cached);
      return actual.tokens;
    };
    const Tokens prompt = NoisyPrompt(0, 180);
    const Tokens answer = expect_hit(Seeded(prompt, 20), 0);
    expect_hit(Seeded(Join(prompt, 180, answer), 12), 192);
    // The draft layer's row depends on the token after it.
    expect_hit(Seeded(Join(prompt, 128, StoryPrompt(0)), 12), drafts > 0 ? 64 : 128);
    expect_hit(Seeded(Join(prompt, 128, {}), 4), 64);
    Request scored = Seeded(Join(prompt, 70, {}), 1);
    scored.prompt_logprobs = 0;
    expect_hit(scored, 0);
    EXPECT_EQ(warm.Stats().prefix_hits, drafts > 0 ? 320 : 384);
    EXPECT_EQ(warm.Stats().prefix_queries, 180 + 200 + 141 + 128 + 70);
  }
}

// DeepSeek's and MiMo's later draft steps write cache rows, and MiMo's cache is not latent.
TEST_P(PrefixCache, HoldsForEveryModelInStagesAndShards) {
  const auto models = nlohmann::json::parse(ReadTextFile("tests/data/random_models.json"));
  for (const auto& [name, stages, shards] : {std::tuple{"glm", 3, 1},
                                             {"deepseek", 1, 1},
                                             {"deepseek", 2, 2},
                                             {"mimo", 1, 1},
                                             {"mimo", 2, 2},
                                             {"flash", 3, 2}}) {
    SCOPED_TRACE(testing::Message() << name << " -pp " << stages << " -tp " << shards);
    const TempFolder folder;
    nlohmann::json config = models.at(name);
    config["intermediate_size"] = config["moe_intermediate_size"] = 2 * kColumnStep;
    folder.Write("config.json", config.dump());
    EngineOptions options = Warm(3);
    options.model = folder.path();
    options.dummy_weights = true;
    options.pipeline_parallel_size = stages;
    options.tensor_parallel_size = shards;
    options.device_ids.assign(options.RankCount(), 0);
    options.speculation.waves = false;  // They would spread the drafts over updates by chance.
    Engine engine(options);

    // The answer fills the second page.
    const Tokens prompt = NoisyPrompt(0, 120);
    Request request = Seeded(Join(prompt, 120, GenerateOne(engine, Seeded(prompt, 12)).tokens), 8);
    const Completion warm = GenerateOne(engine, request);
    request.cache_salt = "cold";
    const Completion cold = GenerateOne(engine, request);
    EXPECT_EQ(warm.updates.back().cached_tokens, 2 * kPageTokens);
    EXPECT_EQ(cold.updates.back().cached_tokens, 0);
    ExpectSameResults({warm}, {cold});
    EXPECT_EQ(Drafts(warm), Drafts(cold));
  }
}

TEST_P(PrefixCache, EvictsTheLeastRecentlyUsedAndKeepsSaltsApart) {
  EngineOptions options = Warm(0);
  options.max_model_len = 128;
  options.num_gpu_blocks_override = 3;
  Engine engine(options);
  const auto cached = [&](const char* salt) {
    Request request = Seeded(NoisyPrompt(0, 66), 1);
    request.cache_salt = salt;
    return CachedTokens(engine, request);
  };
  EXPECT_EQ((std::vector{cached(""), cached("b"), cached(""), cached("c"), cached(""), cached("b")}),
            (std::vector{0, 0, 64, 0, 64, 0}));
  EXPECT_EQ(engine.Stats().cache_usage, 0);
}

// Prompts go on from earlier prompts and answers, on a starved cache, and some requests hang up.
TEST_P(PrefixCache, RandomTrafficGetsItsColdOutputs) {
  std::mt19937 random(1);
  Engine cold(Cold(0));
  std::vector<Request> requests;
  std::vector<Completion> expected;
  for (int i = 0; i < 10; ++i) {
    Tokens prompt = NoisyPrompt(i, i < 2 ? 100 : 1 + static_cast<int>(random() % 8));
    if (i >= 2) {
      const size_t earlier = random() % i;
      prompt = Join(Join(requests[earlier].prompt, 180, expected[earlier].tokens), 110 + random() % 70, prompt);
    }
    // The first two start together, and neither can end without a page of the other's.
    expected.push_back(GenerateOne(cold, requests.emplace_back(Seeded(prompt, i < 2 ? 110 : 32))));
  }

  for (const int stages : {1, 3}) {
    EngineOptions options = Warm(3);
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(stages, 0);
    options.max_num_batched_tokens = 80;
    options.num_gpu_blocks_override = 5;
    Engine engine(options);
    std::vector<Completion> actual = Generate(engine, requests, [&](size_t i, const Completion& so_far, auto& ids) {
      if (i % 4 == 3 && so_far.updates.size() == 2) engine.Cancel(ids[i]);
    });
    for (size_t i = 3; i < actual.size(); i += 4) {
      EXPECT_TRUE(std::equal(actual[i].tokens.begin(), actual[i].tokens.end(), expected[i].tokens.begin()));
      actual[i] = expected[i];
    }
    ExpectSameResults(actual, expected);
    EXPECT_GT(engine.Stats().prefix_hits, 4 * kPageTokens);
    EXPECT_GT(engine.Stats().preemptions, 0);
  }
}

}  // namespace
}  // namespace winnow::test
