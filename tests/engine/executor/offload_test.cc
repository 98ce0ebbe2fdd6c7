// The engine with routed experts in host memory. Its ranks share one GPU, which may be emulated.

#include <gmock/gmock.h>

#include "engine/diagnostics/step_benchmark.h"
#include "engine/diagnostics/verification.h"
#include "engine/harness.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

constexpr size_t kAll = size_t{1} << 30;
constexpr size_t kLayerBytes = 1'600'000;  // A little more than a layer's experts take. There are three, and MTP's.

class CudaOffloading : public testing::Test {
 protected:
  void SetUp() override { SkipWithoutGpu(); }

  static EngineOptions Options(size_t bytes, size_t cache_bytes, int drafts = 0) {
    EngineOptions options = TinyOptions(DeviceKind::kCuda, drafts);
    options.offload = {.bytes = bytes, .cache_bytes = cache_bytes};
    options.device.threads = 1;
    options.max_model_len = 128;
    options.max_num_seqs = 2;
    options.max_num_batched_tokens = 16;
    return options;
  }

  static EngineOptions Split(EngineOptions options, int ranks, int stages) {
    options.tensor_parallel_size = ranks;
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(options.RankCount(), 0);
    options.kv_cache_memory_bytes = size_t{16} << 20;
    return options;
  }

  static std::vector<Request> Requests() {
    return {Seeded(StoryPrompt(0), {}, 4), Seeded(NoisyPrompt(1, 3), {.temperature = 1}, 4)};
  }

  static std::vector<Completion> Answers(const EngineOptions& options) {
    Engine engine(options);
    return Generate(engine, Requests());
  }

  static std::vector<Completion> PlainAnswers(EngineOptions options) {
    options.enforce_eager = true;
    return Answers(options);
  }
};

TEST_F(CudaOffloading, AllOrHalfScoreAsTransformersDoes) {
  ScoredText text = ExpectedScores().front();
  text.ids.resize(25);
  text.logprobs.resize(24);
  for (const size_t bytes : {kAll, 2 * kLayerBytes}) {
    Engine engine(Options(bytes, kLayerBytes));
    const LogprobError error =
        text.Compare(GenerateOne(engine, {.prompt = text.ids, .max_tokens = 0, .prompt_logprobs = 0}));
    EXPECT_TRUE(error.IsWithin(kTargetLimit)) << error.Text();
    EXPECT_GT(engine.Stats().experts.FromHost(), 0);
  }
}

TEST_F(CudaOffloading, NoCacheNorDraftNorStageChangesABit) {
  const std::vector<Completion> expected = PlainAnswers(Options(kAll, 0));
  for (const size_t cache_bytes : {kLayerBytes, kAll}) {
    EngineOptions options = Options(kAll, cache_bytes, /*drafts=*/2);
    options.device.threads = 2;
    Engine engine(cache_bytes == kAll ? Split(options, 1, 2) : options);
    ExpectSameResults(Generate(engine, Requests()), expected);
    EXPECT_GT(engine.Stats().accepted_tokens, 0);
    EXPECT_GT(engine.Stats().experts.cache, 0);
  }
}

TEST_F(CudaOffloading, EachRankOffloadsItsOwnSlices) {
  ExpectSameResults(Answers(Split(Options(kLayerBytes, kLayerBytes / 4, /*drafts=*/1), 2, 1)),
                    PlainAnswers(Split(Options(kLayerBytes, 0), 2, 1)));
}

// These take the emulator minutes.
class CudaOffloadingAtLength : public CudaOffloading {};

TEST_F(CudaOffloadingAtLength, BenchStepCountsTheBytesThatComeFromTheHost) {
  const StepTiming timing = BenchmarkStep(Options(kAll, 0), {.layers = {{1, 3}}, .context = 16, .steps = 1});
  const HostTiming host = timing.host.value_or(HostTiming{});
  constexpr int kCodeBytes = /*layers=*/2 * /*experts=*/2 * 3 * 256 * 256;
  EXPECT_GE(host.bytes, kCodeBytes);
  EXPECT_LE(host.bytes, kCodeBytes + kCodeBytes / 128) << "with 128 bytes for each panel's scales";
  EXPECT_GT(host.gb_per_s, 0);
  EXPECT_EQ(host.hit_rate, 0);
}

TEST_F(CudaOffloadingAtLength, DecodeStepsThatAreTooLargeForAGraphAreStreamed) {
  EngineOptions options = Options(kAll, kLayerBytes, /*drafts=*/3);
  options.max_num_seqs = 70;
  options.max_num_batched_tokens = 1024;
  options.num_gpu_blocks_override = 256;
  Engine engine(options);
  const Completion alone = GenerateOne(engine, Seeded(StoryPrompt(0), {}, 8));
  EXPECT_EQ(engine.Stats().experts.streamed, 0);
  for (const Completion& each : Generate(engine, std::vector(70, Seeded(StoryPrompt(0), {}, 8)))) {
    EXPECT_EQ(each.tokens, alone.tokens);
  }
  EXPECT_GT(engine.Stats().experts.streamed, 3 * 4 * kLayerBytes * 0.9) << "more than the prefill";
}

TEST_F(CudaOffloadingAtLength, ALongPromptScoresAsWithNothingOffloaded) {
  const auto scores = [](size_t bytes) {
    EngineOptions options = Split(Options(bytes, 0), 2, 2);
    options.max_model_len = options.max_num_batched_tokens = 1024;
    Engine engine(options);
    return Generate(engine, {{.prompt = NoisyPrompt(0, 700), .max_tokens = 0, .prompt_logprobs = 0}});
  };
  ExpectSameResults(scores(kAll), scores(0));
}

TEST_F(CudaOffloadingAtLength, VerifyComparesWithTheSameLayersOffloaded) {
  EngineOptions options = Split(Options(kLayerBytes, 0, /*drafts=*/2), 1, 2);
  const Verification result = Verify(options, Requests(), /*layers=*/0);
  EXPECT_THAT(result.plainest.options.offload.layers, testing::ElementsAre(1, 1));
  EXPECT_GT(result.plainest.stats.experts.FromHost(), 0);
  EXPECT_EQ(result.comparisons.size(), 4);
  for (const Comparison& comparison : result.comparisons) EXPECT_EQ(comparison.verdict.first_difference, std::nullopt);
}

TEST_F(CudaOffloadingAtLength, APrefixHitChangesNoBit) {
  EngineOptions options = Options(kAll, kLayerBytes, /*drafts=*/2);
  options.enable_prefix_caching = true;
  Engine engine(options);
  const Request request = Seeded(NoisyPrompt(0, 100), {.temperature = 1}, 20);
  const Completion first = GenerateOne(engine, request);
  ExpectSameResults({GenerateOne(engine, request)}, {first});
  EXPECT_GT(engine.Stats().prefix_hits, 0);
}

}  // namespace
}  // namespace winnow::test
