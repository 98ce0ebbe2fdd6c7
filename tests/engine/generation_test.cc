// What the engine generates: the expected values, the model's distribution, the ends of requests, and masks.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <future>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>

#include "engine/harness.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;

class Generation : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(Generation);

Tokens First(const Tokens& tokens, size_t count) { return {tokens.begin(), tokens.begin() + count}; }

TEST_P(Generation, AnswersEveryChatAsTheOracleDoes) {
  const std::vector<Chat> chats = ExpectedChats();
  std::vector<Request> requests;
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  for (const Chat& chat : chats) {
    requests.push_back({.prompt = chat.prompt});
    prompt_tokens += std::ssize(chat.prompt);
    output_tokens += std::ssize(chat.output);
  }
  for (const int drafts : {0, 3}) {
    Engine engine(WithLargeSteps(TinyOptions(GetParam(), drafts)));
    const std::vector<Completion> completions = Generate(engine, requests);
    for (size_t i = 0; i < chats.size(); ++i) {
      EXPECT_EQ(completions[i].tokens, chats[i].output) << "chat " << i << " with " << drafts << " drafts";
      EXPECT_EQ(completions[i].finish_reason, FinishReason::kStop);
      EXPECT_EQ(completions[i].stop_token, std::nullopt);
      EXPECT_TRUE(completions[i].updates[0].first_scheduled);
    }
    const EngineStats stats = engine.Stats();
    EXPECT_EQ(stats.prompt_tokens, prompt_tokens);
    EXPECT_EQ(stats.generation_tokens, output_tokens);
    EXPECT_EQ(stats.draft_tokens, drafts * stats.drafts);
    EXPECT_EQ(stats.accepted_tokens,
              std::reduce(stats.accepted_per_position.begin(), stats.accepted_per_position.end()));
    EXPECT_EQ(stats.accepted_tokens > output_tokens / 2, drafts > 0);
  }
}

TEST_P(Generation, ScoresPromptsAsTheOracleDoes) {
  const std::vector<ScoredText> texts = ExpectedScores();
  std::vector<Request> requests;
  requests.reserve(texts.size());
  for (const ScoredText& text : texts) requests.push_back({.prompt = text.ids, .max_tokens = 0, .prompt_logprobs = 2});
  Engine engine(WithLargeSteps(TinyOptions(GetParam(), 1)));
  const std::vector<Completion> completions = Generate(engine, requests);

  for (size_t i = 0; i < texts.size(); ++i) {
    const Completion& completion = completions[i];
    EXPECT_EQ(completion.finish_reason, FinishReason::kLength);
    EXPECT_TRUE(completion.tokens.empty());
    ASSERT_EQ(completion.prompt_logprobs.size(), texts[i].logprobs.size());
    for (size_t t = 0; t < texts[i].logprobs.size(); ++t) {
      const auto& [chosen, top] = completion.prompt_logprobs[t];
      ASSERT_EQ(chosen.token, texts[i].ids[t + 1]);
      ASSERT_EQ(top.size(), 2);
      ASSERT_GE(top[0].logprob, std::max(top[1].logprob, chosen.logprob));
    }
    const LogprobError error = texts[i].Compare(completion);
    EXPECT_TRUE(error.IsWithin(kTargetLimit)) << error.Text() << " in text " << i;
  }
}

TEST_P(Generation, GivesATokenTheSameLogprobAsOutputAndAsPrompt) {
  Engine engine(TinyOptions(GetParam(), 3));
  Request request{.prompt = NoisyPrompt(1, 120),
                  .sampling = {.temperature = 1.5},
                  .seed = 1,
                  .max_tokens = 24,
                  .ignore_eos = true,
                  .logprobs = 1,
                  .prompt_logprobs = 4};
  const Completion generated = GenerateOne(engine, request);
  request.prompt.insert(request.prompt.end(), generated.tokens.begin(), generated.tokens.end());
  const Completion scored = GenerateOne(engine, request);

  ASSERT_EQ(generated.logprobs.size(), 24);
  for (size_t i = 0; i < generated.logprobs.size(); ++i) {
    const Logprobs& as_output = generated.logprobs[i];
    const Logprobs& as_prompt = scored.prompt_logprobs.at(119 + i);
    ASSERT_EQ(as_output.top.size(), 1);
    ASSERT_EQ(as_prompt.top.size(), 4);
    EXPECT_EQ(as_output.chosen.token, generated.tokens[i]);
    EXPECT_EQ(as_output.chosen.logprob, as_prompt.chosen.logprob);
    EXPECT_EQ(as_output.top[0].token, as_prompt.top[0].token);
  }
}

// Places each sample at a random point of its own share of [0, 1), the likeliest tokens coming first. If the samples
// follow the model's distributions at `temperature`, the points are uniform. Returns chi-squared over ten bins.
double ChiSquared(const std::vector<Completion>& completions, double temperature) {
  std::mt19937 random(1);
  std::array<int, 10> bins{};
  for (const Completion& completion : completions) {
    for (const auto& [chosen, all] : completion.logprobs) {
      double total = 0;
      double point = 0;
      for (const auto& [token, logprob] : all) {
        const double weight = std::exp(logprob / temperature);
        if (token == chosen.token) point = total + weight * (static_cast<double>(random()) * 0x1p-32);
        total += weight;
      }
      ++bins.at(static_cast<size_t>(point / total * bins.size()));
    }
  }
  const double expected = std::reduce(bins.begin(), bins.end(), 0.0) / bins.size();
  double sum = 0;
  for (const int count : bins) sum += (count - expected) * (count - expected) / expected;
  return sum;
}

TEST_P(Generation, SamplesFromTheModelsDistribution) {
  constexpr float kTemperature = 3;
  constexpr double kCritical = 27.9;  // Passed by chance once in 1,000 times, with nine degrees of freedom.
  EngineOptions options = TinyOptions(GetParam(), 1);
  options.max_logprobs = 1024;
  Engine engine(options);
  constexpr int kRequests = 36;
  std::vector<Request> requests;
  requests.reserve(kRequests);
  for (int i = 0; i < kRequests; ++i) {
    requests.push_back({.prompt = NoisyPrompt(i, 4),
                        .sampling = {.temperature = kTemperature},
                        .seed = i / 4,
                        .choice = i % 4,
                        .max_tokens = 60,
                        .ignore_eos = true,
                        .logprobs = 1024});
  }
  const std::vector<Completion> completions = Generate(engine, requests);
  EXPECT_GT(engine.Stats().accepted_tokens, 100);
  EXPECT_LT(ChiSquared(completions, kTemperature), kCritical);
  // The test has the power to see a temperature that is a tenth off.
  EXPECT_GT(ChiSquared(completions, kTemperature * 0.9), kCritical);
  EXPECT_GT(ChiSquared(completions, kTemperature * 1.1), kCritical);
}

TEST_P(Generation, AcceptsNearlyAllFirstDraftsOfSampledStories) {
  Engine engine(TinyOptions(GetParam(), 1));
  constexpr int kRequests = 24;
  std::vector<Request> requests;
  requests.reserve(kRequests);
  for (int i = 0; i < kRequests; ++i) {
    requests.push_back({.prompt = StoryPrompt(i), .sampling = {.temperature = 1}, .seed = i, .max_tokens = 150});
  }
  Generate(engine, requests);
  const EngineStats stats = engine.Stats();
  ASSERT_GE(stats.drafts, 1000);
  EXPECT_GE(static_cast<double>(stats.accepted_per_position[0]) / stats.drafts, 0.97);
}

TEST_P(Generation, DrawsAfreshForEachChoiceAndWithoutASeed) {
  Engine engine(TinyOptions(GetParam()));
  const Request unseeded{
      .prompt = StoryPrompt(0), .sampling = {.temperature = 5}, .max_tokens = 30, .ignore_eos = true};
  Request seeded = unseeded;
  seeded.seed = -7;
  Request second_choice = seeded;
  second_choice.choice = 1;
  const std::vector<Completion> results = Generate(engine, {unseeded, unseeded, seeded, seeded, second_choice});
  EXPECT_NE(results[0].tokens, results[1].tokens);
  EXPECT_EQ(results[2].tokens, results[3].tokens);
  EXPECT_NE(results[2].tokens, results[4].tokens);
}

TEST_P(Generation, PenalizesTheOutputAndOnlyRepetitionThePrompt) {
  Engine engine(TinyOptions(GetParam(), 3));
  const Chat echo = ExpectedChats()[1];  // The answer repeats the prompt's words.
  const Request counted{.prompt = NoisyPrompt(4, 60),
                        .sampling = {.presence_penalty = 1.5, .frequency_penalty = 2},
                        .max_tokens = 100,
                        .ignore_eos = true,
                        .logprobs = 20};
  const Request forbidden{.prompt = echo.prompt, .sampling = {.repetition_penalty = 1e6}, .max_tokens = 20};
  const std::vector<Completion> results = Generate(engine, {counted, forbidden});

  // Subtracting from the logits and from the logprobs picks the same token.
  Tokens output;
  int overruled = 0;
  for (const auto& [chosen, top] : results[0].logprobs) {
    const auto penalized = [&](const TokenLogprob& x) {
      const auto count = static_cast<float>(std::ranges::count(output, x.token));
      return x.logprob - 2 * count - (count > 0 ? 1.5F : 0);
    };
    EXPECT_GE(penalized(chosen), penalized(std::ranges::max(top, {}, penalized)) - 1e-4F) << "token " << output.size();
    overruled += chosen.token != top[0].token ? 1 : 0;
    output.push_back(chosen.token);
  }
  EXPECT_GT(overruled, 0);

  std::set<int32_t> seen(echo.prompt.begin(), echo.prompt.end());
  EXPECT_GT(results[1].tokens.size(), 10);
  for (const int32_t token : results[1].tokens) EXPECT_TRUE(seen.insert(token).second) << token;
}

// Whether the request's last token was an accepted draft, so that the device had gone on past it.
bool EndedInADraft(const Completion& completion) {
  const Update& last = completion.updates.back();
  return last.accepted_drafts == std::ssize(last.tokens);
}

TEST_P(Generation, StopsInsideAnAcceptedDraft) {
  Engine engine(TinyOptions(GetParam(), 5));
  const Chat chat = ExpectedChats()[0];
  std::vector<Request> requests;
  std::vector<size_t> lengths;
  for (size_t i = 0; i < 12; ++i) {
    requests.push_back(
        {.prompt = chat.prompt, .stop_token_ids = Shared(std::vector{7, chat.output[i]}), .logprobs = 0});
    lengths.push_back(std::ranges::find(chat.output, chat.output[i]) - chat.output.begin() + 1);
  }
  const std::vector<Completion> stopped = Generate(engine, requests);
  for (size_t i = 0; i < stopped.size(); ++i) {
    EXPECT_EQ(stopped[i].tokens, First(chat.output, lengths[i]));
    EXPECT_EQ(stopped[i].logprobs.size(), lengths[i]);
    EXPECT_EQ(stopped[i].finish_reason, FinishReason::kStop);
    EXPECT_EQ(stopped[i].stop_token, chat.output[i]);
  }
  EXPECT_TRUE(std::ranges::any_of(stopped, EndedInADraft));

  std::set<int32_t> eos_in_drafts;
  for (const Chat& other : ExpectedChats()) {
    if (other.prompt.size() > 160) continue;
    const Completion completion = GenerateOne(engine, {.prompt = other.prompt});
    EXPECT_EQ(completion.tokens, other.output);
    if (EndedInADraft(completion)) eos_in_drafts.insert(completion.tokens.back());
  }
  EXPECT_THAT(eos_in_drafts, testing::ElementsAre(1004, 1006));
}

TEST_P(Generation, EndsAtMaxTokensWhereverTheDraftsStand) {
  Engine engine(TinyOptions(GetParam(), 5));
  const Chat chat = ExpectedChats()[0];
  constexpr int kRequests = 15;
  std::vector<Request> requests;
  requests.reserve(kRequests);
  for (int count = 0; count < kRequests; ++count) requests.push_back({.prompt = chat.prompt, .max_tokens = count});
  const std::vector<Completion> completions = Generate(engine, requests);
  for (size_t count = 0; count < completions.size(); ++count) {
    EXPECT_EQ(completions[count].tokens, First(chat.output, count));
    EXPECT_EQ(completions[count].finish_reason, FinishReason::kLength);
  }
  // Drafts past the limit are not verified, so they are not counted either.
  EXPECT_THAT(completions[4].updates.back().drafts, testing::ElementsAre(chat.output[1], chat.output[2]));

  const int beyond_eos = static_cast<int>(chat.output.size()) + 5;
  const Completion ignoring =
      GenerateOne(engine, {.prompt = chat.prompt, .max_tokens = beyond_eos, .ignore_eos = true});
  ASSERT_EQ(ignoring.tokens.size(), beyond_eos);
  EXPECT_EQ(First(ignoring.tokens, chat.output.size()), chat.output);
}

TEST_P(Generation, FillsTheContextWithNoPageToSpare) {
  const TempFolder folder;
  WriteModelWithoutIndexSharing(folder);
  const Request open_ended{.prompt = NoisyPrompt(2, 100), .ignore_eos = true};
  Request bounded = open_ended;
  bounded.max_tokens = 28;
  Engine roomy(TinyOptions(GetParam()));
  const Completion expected = GenerateOne(roomy, bounded);

  EngineOptions options = TinyOptions(GetParam(), 5);
  options.model = folder.path();
  options.max_model_len = std::nullopt;
  options.num_gpu_blocks_override = 2;
  Engine tight(options);
  ASSERT_EQ(tight.info().max_model_len, 128);
  ExpectSameResults(Generate(tight, {open_ended, open_ended}), {expected, expected});
  EXPECT_EQ(GenerateOne(tight, {.prompt = NoisyPrompt(2, 127)}).tokens.size(), 1);
  const Request scoring{.prompt = NoisyPrompt(2, 128), .max_tokens = 0, .prompt_logprobs = 0};
  EXPECT_EQ(GenerateOne(tight, scoring).prompt_logprobs.size(), 127);
}

// Forbids a quarter of the tokens. Which quarter depends on everything generated so far.
class ShiftingMask : public MaskSource {
 public:
  static bool Allows(std::span<const int32_t> prefix, int32_t token) {
    return (std::reduce(prefix.begin(), prefix.end(), token) + prefix.size()) % 4 != 0;
  }

  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    Tokens prefix(output.begin(), output.end());
    for (const int32_t draft : drafts) {
      EXPECT_TRUE(Allows(prefix, draft));
      prefix.push_back(draft);
    }
    for (int32_t token = 0; token < std::ssize(mask) * 32; ++token) {
      mask[token / 32] |= static_cast<uint32_t>(Allows(prefix, token)) << (token % 32);
    }
  }
};

TEST_P(Generation, ObeysMasksThatDependOnThePrefix) {
  constexpr int kRequests = 9;
  std::vector<Request> requests;
  requests.reserve(kRequests);
  for (int i = 0; i < kRequests; ++i) {
    requests.push_back({.prompt = i < 6 ? StoryPrompt(i) : NoisyPrompt(i, 50),
                        .sampling = {.temperature = i == 0 ? 0.0F : 1.0F},
                        .seed = i,
                        .max_tokens = 25 + i,
                        .ignore_eos = true,
                        .logprobs = 20,
                        .mask_source = i % 4 == 1 ? nullptr : std::make_shared<ShiftingMask>()});
  }
  Engine plain(TinyOptions(GetParam()));
  std::vector<Completion> expected;
  expected.reserve(requests.size());
  for (const Request& request : requests) expected.push_back(GenerateOne(plain, request));

  const Completion& greedy = expected[0];
  int overruled = 0;
  for (size_t t = 0; t < greedy.tokens.size(); ++t) {
    const auto allowed = [&](const TokenLogprob& x) { return ShiftingMask::Allows(First(greedy.tokens, t), x.token); };
    const auto best = std::ranges::find_if(greedy.logprobs[t].top, allowed);
    ASSERT_NE(best, greedy.logprobs[t].top.end());
    EXPECT_EQ(greedy.tokens[t], best->token);
    overruled += best != greedy.logprobs[t].top.begin() ? 1 : 0;
  }
  EXPECT_GT(overruled, 0);

  for (const bool eager : {false, true}) {
    EngineOptions options = TinyOptions(GetParam(), 3);
    options.enforce_eager = eager;
    options.max_num_batched_tokens = 48;
    options.num_gpu_blocks_override = eager ? 7 : 24;
    options.max_model_len = 128;
    Engine engine(options);
    ExpectSameResults(Generate(engine, requests), expected);
    EXPECT_GT(engine.Stats().accepted_per_position[2], 0);
  }
}

// Its masks for the sixth token wait until it is opened.
class StuckMask : public ShiftingMask {
 public:
  void Open() { gate_.set_value(); }

  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    if (output.size() + drafts.size() == 5) opened_.wait();
    ShiftingMask::Allow(output, drafts, mask);
  }

 private:
  std::promise<void> gate_;
  std::shared_future<void> opened_ = gate_.get_future();
};

TEST_P(Generation, ASlowMaskHoldsUpOnlyItsOwnRequest) {
  const auto masked = [](int story, std::shared_ptr<MaskSource> source) {
    return Request{
        .prompt = StoryPrompt(story), .max_tokens = 40, .ignore_eos = true, .mask_source = std::move(source)};
  };
  std::vector<Request> requests(3, masked(1, std::make_shared<ShiftingMask>()));
  requests[2] = masked(2, std::make_shared<ShiftingMask>());
  Engine plain(TinyOptions(GetParam()));
  const std::vector<Completion> expected = Generate(plain, requests);

  for (const auto& [drafts, stages] : {std::pair{0, 1}, {3, 1}, {3, 2}}) {
    EngineOptions options = TinyOptions(GetParam(), drafts);
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(stages, 0);
    Engine engine(options);
    const auto resumed = std::make_shared<StuckMask>();
    const auto cancelled = std::make_shared<StuckMask>();
    requests[0].mask_source = cancelled;
    requests[1].mask_source = resumed;
    const std::vector<Completion> results = Generate(engine, requests, [&](size_t index, auto& done, auto& ids) {
      if (index != 2 || !done.finish_reason) return;
      engine.Cancel(ids[0]);
      resumed->Open();
    });
    cancelled->Open();
    EXPECT_EQ(results[0].finish_reason, FinishReason::kCancelled);
    ExpectSameResults({results[1], results[2]}, {expected[1], expected[2]});
  }
}

// While it lasts no thread can start, as at a container's limit.
class NoMoreThreads {
 public:
  NoMoreThreads() {
    pthread_getattr_default_np(&usual_);
    pthread_attr_t impossible;
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, size_t{1} << 60);
    pthread_setattr_default_np(&impossible);
  }
  ~NoMoreThreads() { pthread_setattr_default_np(&usual_); }

 private:
  pthread_attr_t usual_{};
};

TEST(Masks, TakeNoThreadForEachRequest) {
  Engine engine(TinyOptions(DeviceKind::kCpu, 3));
  const auto masked = [] {
    return Request{.prompt = {7}, .seed = 1, .max_tokens = 8, .mask_source = std::make_shared<ShiftingMask>()};
  };
  const std::vector<int32_t> alone = Generate(engine, {masked()})[0].tokens;
  ASSERT_FALSE(alone.empty());
  const NoMoreThreads limit;
  for (const Completion& result : Generate(engine, {masked(), masked(), masked()})) EXPECT_EQ(result.tokens, alone);
}

// Allows everything for three tokens, and then nothing.
class DeadEnd : public MaskSource {
 public:
  explicit DeadEnd(bool throws) : throws_(throws) {}

  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    if (output.size() + drafts.size() < 3) {
      std::ranges::fill(mask, ~0U);
    } else if (throws_) {
      throw std::runtime_error("the grammar broke");
    }
  }

 private:
  bool throws_;
};

TEST_P(Generation, FailsOnlyTheRequestThatCannotBeSampled) {
  constexpr int32_t kPoisoned = 1023;
  const TempFolder folder;
  WriteModelWithNanEmbedding(folder, kPoisoned);
  EngineOptions options = TinyOptions(GetParam(), 3);
  options.model = folder.path();
  Engine engine(options);

  const Chat chat = ExpectedChats()[0];
  Tokens poisoned = NoisyPrompt(3, 150);
  poisoned[0] = poisoned[149] = kPoisoned;
  const std::vector<Completion> results =
      Generate(engine, {{.prompt = poisoned, .logprobs = 3},
                        {.prompt = poisoned, .max_tokens = 0, .prompt_logprobs = 3},
                        {.prompt = chat.prompt, .logprobs = 3, .mask_source = std::make_shared<DeadEnd>(false)},
                        {.prompt = chat.prompt, .mask_source = std::make_shared<DeadEnd>(true)},
                        {.prompt = chat.prompt}});
  for (int i = 0; i < 4; ++i) EXPECT_EQ(results[i].finish_reason, FinishReason::kError) << "request " << i;
  EXPECT_THAT(results[0].error, HasSubstr("not finite"));
  EXPECT_THAT(results[1].error, HasSubstr("not finite"));
  EXPECT_THAT(results[2].error, HasSubstr("No token is allowed"));
  EXPECT_EQ(results[2].tokens, First(chat.output, 3));
  EXPECT_EQ(results[3].error, "the grammar broke");
  EXPECT_EQ(results[4].tokens, chat.output);

  // These take over the pages that are full of NaN.
  for (const Completion& later : Generate(engine, std::vector<Request>(9, {.prompt = chat.prompt, .max_tokens = 8}))) {
    EXPECT_EQ(later.tokens, First(chat.output, 8));
  }
}

// Only attention brings it to the last row, and past index_topk only if the indexer selects it.
TEST_P(Generation, ANanInsideAPromptFailsItAndSharesNoPage) {
  constexpr int32_t kPoisoned = 1023;
  const TempFolder folder;
  WriteModelWithNanEmbedding(folder, kPoisoned);
  for (const CacheFormat cache : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    EngineOptions options = TinyOptions(GetParam(), 3);
    options.model = folder.path();
    options.kv_cache_dtype = cache;
    Engine engine(options);
    for (const auto& [length, position] : {std::pair{20, 7}, {100, 7}, {200, 70}, {700, 400}}) {
      SCOPED_TRACE(length);
      Tokens prompt = NoisyPrompt(length, length);
      const int32_t clean = std::exchange(prompt[position], kPoisoned);
      for (const Completion& result : Generate(engine, std::vector<Request>(2, {.prompt = prompt, .max_tokens = 1}))) {
        EXPECT_THAT(result.error, HasSubstr("not finite"));
      }
      prompt[position] = clean;
      const Completion later = GenerateOne(engine, {.prompt = prompt, .max_tokens = 1});
      EXPECT_EQ(later.error, "");
      EXPECT_EQ(later.updates.back().cached_tokens, 0);
    }
  }
}

}  // namespace
}  // namespace winnow::test
