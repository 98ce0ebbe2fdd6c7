// Every way to split a model, with every way to draft, gives the plainest set-up's tokens and logprobs, bit for bit.
// On a GPU, all ranks share that GPU.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/file.h"
#include "engine/harness.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

// Five requests, which meet every event however fast the stages are, given a cache of three pages:
//   The quitter runs alone, and hangs up with steps in flight.
//   The eldest then arrives, and two younger ones at its first token. Each has a page, and cannot end without another.
//   The last waits for room, and ends at the context's limit.
class Traffic {
 public:
  static constexpr int kPages = 3;

  explicit Traffic(int context)
      : requests_{Seeded(NoisyPrompt(0, 10), {.temperature = 2}, std::nullopt),
                  Seeded(NoisyPrompt(1, kPrompt), {.temperature = 1, .top_p = 0.9}, kAnswer),
                  Seeded(NoisyPrompt(2, kPrompt), {.temperature = 1.5, .frequency_penalty = 2}, kAnswer),
                  Seeded(NoisyPrompt(3, kPrompt), {}, kAnswer),
                  Seeded(NoisyPrompt(4, context - 12), {.temperature = 2}, std::nullopt)} {
    requests_[3].prompt_logprobs = 1;
  }

  // Each request alone. The quitter's is cut off where it would hang up.
  std::vector<Completion> RunInTurn(Engine& engine) const {
    std::vector<Request> requests = requests_;
    requests[kQuitter].max_tokens = kPatience;
    std::vector<Completion> results = GenerateInTurn(engine, requests);
    results[kQuitter].finish_reason = FinishReason::kCancelled;
    return results;
  }

  std::vector<Completion> Run(Engine& engine) const {
    std::vector<Completion> results(requests_.size());
    std::vector<RequestId> ids;
    std::latch open(std::ssize(requests_));
    const std::function<void(size_t)> submit_up_to = [&](size_t last) {
      for (size_t i = ids.size(); i <= last; ++i) {
        ids.push_back(engine.Submit(requests_[i], [&, i](Update update) {
          results[i].Add(std::move(update));
          if (i == kQuitter && (results[i].tokens.size() >= kPatience || results[i].finish_reason)) {
            engine.Cancel(ids[kQuitter]);
            submit_up_to(kEldest);
          }
          if (i == kEldest) submit_up_to(requests_.size() - 1);
          if (results[i].finish_reason) open.count_down();
        }));
      }
    };
    engine.Submit({.prompt = {0}, .max_tokens = 0}, [&](const Update&) { submit_up_to(kQuitter); });
    open.wait();
    results[kQuitter].tokens.resize(kPatience);
    results[kQuitter].logprobs.resize(kPatience);
    return results;
  }

 private:
  static constexpr size_t kQuitter = 0;
  static constexpr size_t kEldest = 1;
  static constexpr size_t kPatience = 10;  // Tokens.
  static constexpr int kPrompt = 40;       // With two rounds of seven drafts, it still fits in one page.
  static constexpr int kAnswer = kPageTokens + 2 - kPrompt;

  std::vector<Request> requests_;
};

// All but that of one stage, as values of VLLM_PP_LAYER_PARTITION.
std::vector<std::string> EveryPartition(int layers) {
  std::vector<std::string> partitions;
  for (unsigned cuts = 1; cuts < 1U << (layers - 1); ++cuts) {
    std::vector<int> sizes{1};
    for (int layer = 0; layer < layers - 1; ++layer) {
      if ((cuts >> layer & 1) != 0) sizes.push_back(0);
      ++sizes.back();
    }
    partitions.push_back(fmt::format("{}", fmt::join(sizes, ",")));
  }
  return partitions;
}

struct Drafting {
  int depth;
  bool waves;
};

class Splits : public testing::TestWithParam<std::tuple<DeviceKind, Drafting>> {
 protected:
  void SetUp() override {
    if (kind_ == DeviceKind::kCuda) SkipWithoutGpu();
  }

  // The last request passes index_topk as it decodes.
  EngineOptions Tiny(int group_size = 1) const {
    EngineOptions options = TinyOptions(kind_);
    options.device.threads = 1;
    options.tensor_parallel_size = group_size;
    options.device_ids.assign(group_size, 0);
    options.max_model_len = 136;
    options.max_num_seqs = 3;
    options.max_num_batched_tokens = 64;
    options.num_gpu_blocks_override = Traffic::kPages;
    return options;
  }

  // Its drafts stand only through the noise that they share with the samples.
  EngineOptions Random(const char* name) const {
    folder_.Write("config.json", nlohmann::json::parse(ReadTextFile("tests/data/random_models.json")).at(name).dump());
    EngineOptions options = Tiny();
    options.model = folder_.path();
    options.dummy_weights = true;
    options.max_model_len = 68;
    return options;
  }

  void ExpectThePlainestResults(EngineOptions options, const std::vector<std::string>& partitions) const {
    const Traffic traffic(options.max_model_len.value());
    const std::vector<Completion> expected = [&] {
      EngineOptions plainest = options;
      plainest.enforce_eager = true;
      Engine engine(plainest);
      return traffic.RunInTurn(engine);
    }();
    ASSERT_EQ(expected.back().tokens.size(), 12);

    options.num_speculative_tokens = drafting_.depth;
    options.speculation.waves = drafting_.waves;
    for (const std::string& partition : partitions) {
      SCOPED_TRACE(partition);
      options.layer_partition = partition;
      options.pipeline_parallel_size = static_cast<int>(std::ranges::count(partition, ',')) + 1;
      options.device_ids.assign(options.RankCount(), 0);
      Engine engine(options);
      const std::vector<Completion> results = traffic.Run(engine);
      ExpectSameResults(results, expected);

      const EngineStats stats = engine.Stats();
      EXPECT_GT(stats.preemptions, 0);
      EXPECT_EQ(RanWaves(results), drafting_.waves && options.pipeline_parallel_size > 1);
      if (drafting_.depth == 0) continue;
      EXPECT_GT(stats.accepted_tokens, 0);
      EXPECT_GT(stats.draft_tokens, stats.accepted_tokens);
      EXPECT_GT(stats.draft_tokens, stats.drafts * (drafting_.depth / 2));  // Some rounds end with their request.
    }
  }

 private:
  const DeviceKind kind_ = std::get<DeviceKind>(GetParam());
  const Drafting drafting_ = std::get<Drafting>(GetParam());
  const TempFolder folder_;
};

std::string CaseName(const testing::TestParamInfo<Splits::ParamType>& info) {
  const auto& [kind, drafting] = info.param;
  return fmt::format("{}_{}_{}", DeviceName({kind, 0}), drafting.depth, drafting.waves ? "waves" : "drafts");
}

constexpr auto kDraftings =
    std::to_array<Drafting>({{0, false}, {1, false}, {1, true}, {3, false}, {3, true}, {7, false}, {7, true}});
INSTANTIATE_TEST_SUITE_P(, Splits,
                         testing::Combine(testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                                          testing::ValuesIn(kDraftings)),
                         CaseName);

TEST_P(Splits, OfTheTinyModel) { ExpectThePlainestResults(Tiny(), EveryPartition(4)); }
TEST_P(Splits, OfDeepSeek) { ExpectThePlainestResults(Random("deepseek"), EveryPartition(3)); }
TEST_P(Splits, OfMimo) { ExpectThePlainestResults(Random("mimo"), EveryPartition(2)); }
TEST_P(Splits, OfFlash) { ExpectThePlainestResults(Random("flash"), EveryPartition(3)); }

TEST_P(Splits, WithLookupDrafts) {
  for (const DraftMethod method : {DraftMethod::kNgram, DraftMethod::kMtp}) {
    EngineOptions options = Tiny();
    options.speculation.method = method;
    options.speculation.lookup = {1, 3};
    ExpectThePlainestResults(options, {"4", "1,2,1"});
  }
}

// Ranks round their sums in their own way, so the plainest set-up has as many in its one stage.
TEST_P(Splits, WithTwoRanksInAStage) { ExpectThePlainestResults(Tiny(2), {"4", "3,1"}); }

// Only layers 0, 1, 2, 6 and 10 have indexers. So stages start and end at every place in a run of shared layers.
TEST_P(Splits, OfTwelveLayers) {
  ExpectThePlainestResults(Random("glm"), {"1,1,1,1,1,1,1,1,1,1,1,1", "3,2,3,4", "4,3,2,3", "6,5,1"});
}

// Each case takes minutes: ask for them with --gtest_also_run_disabled_tests.
TEST_P(Splits, DISABLED_OfTwelveLayersInEveryWay) { ExpectThePlainestResults(Random("glm"), EveryPartition(12)); }

}  // namespace
}  // namespace winnow::test
