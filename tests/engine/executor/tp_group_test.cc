// Tensor parallelism. It rounds in its own way, so it is held to the oracle's limits, and to itself bit for bit. On a
// GPU, all ranks share that GPU.
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>

#include "base/error.h"
#include "engine/executor/ranks.h"
#include "engine/harness.h"
#include "engine/plan/memory_plan.h"
#include "support/devices.h"
#include "support/nccl.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class TensorParallel : public OnEachDevice {
 protected:
  static EngineOptions Options(int ranks, int stages, int drafts, int context_ranks = 1) {
    EngineOptions options = TinyOptions(GetParam(), drafts);
    options.decode_context_parallel_size = context_ranks;
    options.tensor_parallel_size = ranks;
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(options.RankCount(), 0);
    if (stages == 2) options.layer_partition = "3,1";  // The second stage is handed a selection.
    return options;
  }

  static void ExpectTheOraclesValues(int ranks, int stages, int context_ranks = 1, bool only_nccl = false) {
    EngineOptions options = WithLargeSteps(Options(ranks, stages, 3, context_ranks));
    options.disable_custom_all_reduce = only_nccl;
    Engine engine(options);
    std::vector<Request> requests;
    const std::vector<Chat> chats = ExpectedChats();
    requests.reserve(chats.size());
    for (const Chat& chat : chats) {
      requests.push_back({.prompt = chat.prompt, .max_tokens = static_cast<int>(chat.output.size()) + 1});
    }
    for (size_t i = 0; const Completion& answer : Generate(engine, requests))
      EXPECT_EQ(answer.tokens, chats[i++].output);
    EXPECT_GT(engine.Stats().accepted_tokens, engine.Stats().generation_tokens * 6 / 10);

    for (const ScoredText& text : ExpectedScores()) {
      const Completion scored = GenerateOne(engine, {.prompt = text.ids, .max_tokens = 0, .prompt_logprobs = 0});
      const LogprobError error = text.Compare(scored);
      fmt::print("-tp {} -dcp {} -pp {}, {:4} tokens: logprobs differ by {}\n", ranks, context_ranks, stages,
                 text.ids.size(), error.Text());
      EXPECT_TRUE(error.IsWithin(kTargetLimit));
    }
  }

  // Flat ones make the ranks gather their logits, and peaked ones do not.
  static std::vector<Request> Requests(std::optional<int> logprobs) {
    std::vector<Request> requests{
        {.prompt = NoisyPrompt(0, 120)},
        {.prompt = StoryPrompt(1), .sampling = {.temperature = 1, .top_p = 0.9}},
        {.prompt = NoisyPrompt(2, 20), .sampling = {.temperature = 30, .top_p = 0.5}},
        {.prompt = NoisyPrompt(3, 20), .sampling = {.temperature = 3, .top_k = 40, .frequency_penalty = 1}}};
    for (Request& request : requests) {
      request.seed = 5;
      request.max_tokens = 16;
      request.ignore_eos = true;
      request.logprobs = logprobs;
    }
    return requests;
  }

  static std::vector<Completion> InTurn(const EngineOptions& options, std::optional<int> logprobs) {
    Engine engine(options);
    std::vector<Completion> completions;
    for (const Request& request : Requests(logprobs)) completions.push_back(GenerateOne(engine, request));
    EXPECT_EQ(engine.Stats().accepted_tokens > 0, options.num_speculative_tokens > 0);
    return completions;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(TensorParallel);

TEST_P(TensorParallel, TwoRanksMatchTheOracle) { ExpectTheOraclesValues(2, 1); }
TEST_P(TensorParallel, FourRanksMatchTheOracle) { ExpectTheOraclesValues(4, 1); }
TEST_P(TensorParallel, TwoStagesOfTwoRanksMatchTheOracle) { ExpectTheOraclesValues(2, 2); }

TEST_P(TensorParallel, FourRanksThatDivideTheCacheMatchTheOracle) { ExpectTheOraclesValues(4, 1, 4); }
TEST_P(TensorParallel, TwoPairsThatDivideTheCacheMatchTheOracle) { ExpectTheOraclesValues(4, 1, 2); }
TEST_P(TensorParallel, TwoStagesThatDivideTheCacheMatchTheOracle) { ExpectTheOraclesValues(2, 2, 2); }

// The prompts pass index_topk, and the answers cross from one rank's keys to the other's.
TEST_P(TensorParallel, WithADividedCacheDraftsGraphsStagesAndHitsChangeNoBit) {
  const std::vector<Request> requests = {Seeded(NoisyPrompt(0, 185), {.temperature = 1}, 12),
                                         Seeded(NoisyPrompt(1, 122), {.temperature = 1}, 12),
                                         Seeded(StoryPrompt(0), {.temperature = 4}, 12)};
  EngineOptions plain = Options(2, 1, 0, 2);
  plain.enforce_eager = true;
  plain.max_num_batched_tokens = 50;
  const std::vector<Completion> expected = [&] {
    Engine engine(plain);
    return GenerateInTurn(engine, requests);
  }();
  for (const int stages : {1, 2}) {
    EngineOptions options = Options(2, stages, 3, 2);
    options.enable_prefix_caching = true;
    Engine engine(options);
    for (int run = 0; run < 2; ++run) ExpectSameResults(Generate(engine, requests), expected);
    EXPECT_EQ(engine.Stats().prefix_hits, 2 * kPageTokens);
    EXPECT_GT(engine.Stats().accepted_tokens, 0);
    EXPECT_LT(engine.Stats().accepted_tokens, engine.Stats().draft_tokens);
  }
}

TEST_P(TensorParallel, NcclInGraphsAndLargeStepsMatchesTheOracle) {
  if (GetParam() != DeviceKind::kCuda) GTEST_SKIP() << "NCCL is for GPUs";
  const NcclOnOneGpu nccl;
  if (!nccl.is_possible()) GTEST_SKIP() << NcclOnOneGpu::kNeed;
  for (const int stages : {1, 2})
    ExpectTheOraclesValues(2, stages, /*context_ranks=*/stages, /*only_nccl=*/stages == 1);
}

// Twelve requests with five drafts have 72 rows.
TEST_P(TensorParallel, DraftsChangeNoBitOfACrowdedStep) {
  std::optional<NcclOnOneGpu> nccl;
  if (GetParam() == DeviceKind::kCuda) nccl.emplace();
  std::vector<Request> requests(12);
  for (int i = 0; Request & request : requests) request = Seeded(NoisyPrompt(i++, 8), {.temperature = 1}, 6);
  const auto answers = [&](int drafts) {
    Engine engine(Options(4, 1, drafts));
    return Generate(engine, requests);
  };
  ExpectSameResults(answers(5), answers(0));
}

TEST_P(TensorParallel, DraftsGraphsAndStagesChangeNoBit) {
  EngineOptions plain = Options(2, 1, 0);
  plain.enforce_eager = true;
  const std::vector<Completion> expected = InTurn(plain, 2);
  for (const int stages : {1, 2}) ExpectSameResults(InTurn(Options(2, stages, 3), 2), expected);

  // With logprobs every line is gathered, and sampled as with one stage.
  const std::vector<Completion> elected = InTurn(Options(2, 1, 3), std::nullopt);
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_EQ(elected[i].tokens, expected[i].tokens) << "request " << i;
}

TEST_P(TensorParallel, EndsInTheMiddleOfAStep) {
  std::atomic<int> endings = 0;
  {
    std::atomic<bool> started = false;
    Engine engine(Options(2, 2, 3));
    engine.Submit({.prompt = StoryPrompt(0), .max_tokens = 1000, .ignore_eos = true}, [&](const Update& update) {
      endings += update.finish_reason == FinishReason::kCancelled ? 1 : 0;
      started = true;
      started.notify_one();
    });
    started.wait(false);
  }
  EXPECT_EQ(endings, 1);
}

TEST(TensorParallelPlan, SlicesTheWeightsButNotTheLatentCache) {
  const Checkpoint glm("bench/glm-5.2-fp8", LoadFormat::kDummy);
  const auto gpu = [] { return DescribeGpu(size_t{139} << 30, 90); };
  const std::array gpus{gpu(), gpu(), gpu(), gpu(), gpu(), gpu(), gpu(), gpu()};
  std::vector<const DeviceSpec*> devices;
  devices.reserve(gpus.size());
  for (const auto& described : gpus) devices.push_back(described.get());
  const MemoryPlan plan =
      PlanMemory({.tensor_parallel_size = 8, .max_model_len = 16384, .num_speculative_tokens = 5}, glm, devices);
  ASSERT_TRUE(plan.Fits());
  for (const RankPlan& rank : plan.ranks) {
    EXPECT_NEAR(rank.weights, 755.6e9 / 8, 6e9);  // The embedding, the indexers and the first projections are whole.
    EXPECT_EQ(rank.page, (92'628 + 1'284) * kPageTokens);
  }
}

TEST(TensorParallelPlan, RefusesASizeThatDoesNotDivideTheModel) {
  const auto start = [](int ranks) {
    EngineOptions options = TinyOptions(DeviceKind::kCpu);
    options.tensor_parallel_size = ranks;
    return [options] { Engine{options}; };
  };
  EXPECT_THAT(start(3), ThrowsMessage<Error>(HasSubstr("does not divide the model's num_attention_heads of 4")));
  EXPECT_THAT(start(16), ThrowsMessage<Error>(HasSubstr("the most is 8")));
}

TEST(TensorParallelGroups, HoldOneGenerationOfGpuEach) {
  const auto check = [](std::initializer_list<int> capabilities, int group_size) {
    std::vector<std::unique_ptr<DeviceSpec>> gpus;
    std::vector<const DeviceSpec*> hardware;
    for (const int capability : capabilities) {
      hardware.push_back(gpus.emplace_back(DescribeGpu(size_t{24} << 30, capability)).get());
    }
    RequireUniformGroups(hardware, group_size);
  };
  EXPECT_NO_THROW(check({80, 86, 90, 90}, 2));
  EXPECT_NO_THROW(check({80, 89, 90, 120}, 1));
  EXPECT_THAT([&] { check({80, 86, 90, 90}, 4); },
              ThrowsMessage<Error>(testing::ContainsRegex("A100.*Ampere.*H100.*Hopper.*--pipeline-parallel-size")));
  EXPECT_THROW(check({90, 90, 86, 89}, 2), Error);
  EXPECT_THROW(check({100, 120}, 2), Error);
}

}  // namespace
}  // namespace winnow::test
