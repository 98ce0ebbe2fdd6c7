// A pipeline gives one rank's tokens and logprobs, bit for bit. On a GPU, all its ranks share that GPU.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "base/file.h"
#include "engine/harness.h"
#include "engine/watched_device.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;

constexpr int kContext = 192;
const SpeculationOptions kBatched{.adaptive = false, .waves = false};
const SpeculationOptions kWaves{.adaptive = false, .waves = true};

constexpr std::array kTinySplits{"1,3", "2,2", "3,1", "1,1,2", "1,2,1", "2,1,1", "1,1,1,1"};
constexpr std::array kDrafts{3, 7, 0, 1};

Request Seeded(Tokens prompt, const Sampling& sampling, std::optional<int> max_tokens) {
  return {.prompt = std::move(prompt),
          .sampling = sampling,
          .seed = 5,
          .max_tokens = max_tokens,
          .ignore_eos = true,
          .logprobs = 2};
}

Request Penalized() {
  return Seeded(NoisyPrompt(3, 50), {.temperature = 1.5, .repetition_penalty = 1.5, .frequency_penalty = 2}, 30);
}

// The first crosses index_topk and a page's end, and the last ends at the context's limit.
std::vector<Request> MixedRequests() {
  std::vector<Request> requests{Seeded(NoisyPrompt(0, 120), {}, 20), Penalized(),
                                Seeded(StoryPrompt(1), {.temperature = 1, .top_p = 0.9}, 30),
                                Seeded(NoisyPrompt(4, kContext - 9), {.temperature = 2}, std::nullopt)};
  requests[0].prompt_logprobs = 1;
  requests[2].logit_bias = {{13, 8}, {300, 6}};
  return requests;
}

std::vector<Completion> GenerateInTurn(Engine& engine, const std::vector<Request>& requests) {
  std::vector<Completion> completions;
  completions.reserve(requests.size());
  for (const Request& request : requests) completions.push_back(GenerateOne(engine, request));
  return completions;
}

// Whether some draft was accepted by a step that had no row for it.
bool RanWaves(const std::vector<Completion>& completions) {
  return std::ranges::any_of(completions, [](const Completion& completion) {
    return std::ranges::any_of(completion.updates, [](const Update& update) {
      return !update.finish_reason && update.accepted_drafts == std::ssize(update.tokens);
    });
  });
}

class Pipeline : public OnEachDevice {
 protected:
  static EngineOptions Options(int stages, int drafts, const SpeculationOptions& speculation = {}) {
    EngineOptions options = TinyOptions(GetParam(), drafts);
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(stages, 0);
    options.max_model_len = kContext;
    options.max_num_seqs = 4;
    options.speculation = speculation;
    return options;
  }

  static EngineOptions Split(const std::string& partition, int drafts, const SpeculationOptions& speculation) {
    EngineOptions options = Options(static_cast<int>(std::ranges::count(partition, ',')) + 1, drafts, speculation);
    options.layer_partition = partition;
    return options;
  }

  // Each request alone on one rank, with no drafts and no graphs.
  static std::vector<Completion> Plainest(const EngineOptions& like, const std::vector<Request>& requests) {
    EngineOptions options = Options(1, 0);
    options.model = like.model;
    options.dummy_weights = like.dummy_weights;
    options.enforce_eager = true;
    Engine engine(options);
    return GenerateInTurn(engine, requests);
  }

  static const std::vector<Completion>& Expected() {
    static std::map<DeviceKind, std::vector<Completion>> by_device;
    std::vector<Completion>& completions = by_device[GetParam()];
    if (completions.empty()) completions = Plainest(Options(1, 0), MixedRequests());
    return completions;
  }

  // Random drafts stand only through the noise that they share with the samples, so these requests are hot. Each
  // partition takes the next number of drafts, and every four change between waves and batches.
  static void ExpectOneRanksResults(const nlohmann::json& config, const std::vector<std::string>& partitions) {
    const TempFolder folder;
    folder.Write("config.json", config.dump());
    const std::vector<Request> requests{Seeded(NoisyPrompt(0, 12), {.temperature = 2}, 12),
                                        Seeded(NoisyPrompt(1, 5), {}, 4)};
    std::vector<Completion> expected;
    for (size_t turn = 0; turn < partitions.size(); ++turn) {
      SCOPED_TRACE(partitions[turn]);
      const int drafts = kDrafts[turn % kDrafts.size()];
      EngineOptions options = Split(partitions[turn], drafts, turn / kDrafts.size() % 2 == 0 ? kWaves : kBatched);
      options.model = folder.path();
      options.dummy_weights = true;
      if (expected.empty()) expected = Plainest(options, requests);
      Engine engine(options);
      const std::vector<Completion> completions = Generate(engine, requests);
      ExpectSameResults(completions, expected);
      EXPECT_EQ(engine.Stats().accepted_tokens > 0, drafts > 0);
    }
  }

  // With `T` as the device of each rank.
  template <typename T>
  static Ranks OpenAs(int stages) {
    Ranks ranks;
    for (int i = 0; i < stages; ++i) {
      ranks.devices.push_back(std::make_unique<T>(GetParam()));
      ranks.hardware.push_back(ranks.devices.front().get());
    }
    return ranks;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(Pipeline);

TEST_P(Pipeline, EverySplitGivesOneRanksResults) {
  for (int turn = 0; const char* partition : kTinySplits) {
    const int drafts = kDrafts[turn++ % kDrafts.size()];
    SCOPED_TRACE(fmt::format("{} with {} drafts", partition, drafts));
    Engine engine(Split(partition, drafts, turn % 2 == 0 ? kBatched : SpeculationOptions{}));
    ExpectSameResults(Generate(engine, MixedRequests()), Expected());
    EXPECT_EQ(engine.Stats().accepted_tokens > 0, drafts > 0);
  }
}

TEST_P(Pipeline, WavesGiveOneRanksResults) {
  for (const auto& [stages, drafts] : {std::pair(2, 1), {4, 3}, {3, 7}}) {
    SCOPED_TRACE(fmt::format("{} stages with {} drafts", stages, drafts));
    EngineOptions options = Options(stages, drafts, kWaves);
    options.enforce_eager = drafts == 3;
    Engine engine(options);
    const std::vector<Completion> completions = GenerateInTurn(engine, MixedRequests());
    ExpectSameResults(completions, Expected());
    EXPECT_TRUE(RanWaves(completions));

    const EngineStats stats = engine.Stats();
    EXPECT_GT(stats.accepted_per_position.back(), 0);
    EXPECT_GT(stats.drafts, stats.accepted_per_position.front()) << "No first draft was rejected.";
    EXPECT_TRUE(std::ranges::is_sorted(stats.accepted_per_position, std::greater()));
    EXPECT_LE(stats.draft_tokens, stats.drafts * drafts);
  }
}

// A wrong draft only lowers acceptance, so no other test would see one.
TEST_P(Pipeline, BatchedDraftsAreOneRanksOwn) {
  const auto drafts_of = [](const EngineOptions& options) {
    Engine engine(options);
    std::vector<Tokens> drafts;
    for (const Update& update : GenerateOne(engine, Penalized()).updates) drafts.push_back(update.drafts);
    return drafts;
  };
  EXPECT_EQ(drafts_of(Options(2, 3, kBatched)), drafts_of(Options(1, 3)));
}

// Each request arrives after the one before has had three updates, so that chains go between waves and batches.
TEST_P(Pipeline, SurvivesStaggeredArrivalsPreemptionAndHangUps) {
  const TempFolder unshared;
  WriteModelWithoutIndexSharing(unshared);
  EngineOptions options = Options(4, 3, kWaves);
  options.model = unshared.path();
  options.max_num_batched_tokens = 24;
  options.num_gpu_blocks_override = 5;
  Engine engine(options);

  const std::vector<Request> mixed = MixedRequests();
  const std::vector<Request> requests{mixed[1], Seeded(StoryPrompt(0), {}, 100), mixed[2], mixed[0], mixed[3]};
  std::vector<Completion> results(requests.size());
  std::vector<RequestId> ids(requests.size());
  std::vector<std::promise<void>> ends(requests.size());
  const std::function<RequestId(size_t)> submit = [&](size_t i) {
    return engine.Submit(requests[i], [&, i](Update update) {
      results[i].Add(std::move(update));
      if (results[i].updates.size() == 3 && i + 1 < requests.size()) ids[i + 1] = submit(i + 1);
      if (results[i].updates.size() == 3 && i == 3) engine.Cancel(ids[1]);
      if (results[i].finish_reason) ends[i].set_value();
    });
  };
  submit(0);
  for (std::promise<void>& end : ends) end.get_future().wait();

  EXPECT_EQ(results[1].finish_reason, FinishReason::kCancelled);
  ExpectSameResults({results[3], results[0], results[2], results[4]}, Expected());

  // All four fit at first, and then outgrow their pages.
  const int64_t before = engine.Stats().preemptions;
  ExpectSameResults(Generate(engine, std::vector(4, Penalized())), std::vector(4, Expected()[1]));
  EXPECT_GT(engine.Stats().preemptions, before);
}

// Forbids one token in eight, so that most drafts are still right. Which ones depends on all that came before.
class HoledMask : public MaskSource {
 public:
  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    const int sum = std::reduce(output.begin(), output.end()) + std::reduce(drafts.begin(), drafts.end());
    std::ranges::fill(mask, ~(0x01010101U << sum % 8));
  }
};

TEST_P(Pipeline, MasksReachTheLastStageInBatchesAndInWaves) {
  std::vector<Request> requests{Seeded(StoryPrompt(2), {.temperature = 1}, 60), Seeded(StoryPrompt(3), {}, 30)};
  requests[0].mask_source = std::make_shared<HoledMask>();
  const std::vector<Completion> expected = Plainest(Options(4, 3), requests);
  for (const SpeculationOptions& speculation : {kBatched, kWaves}) {
    Engine engine(Options(4, 3, speculation));
    const std::vector<Completion> results = Generate(engine, requests);
    ExpectSameResults(results, expected);
    EXPECT_EQ(RanWaves({results[0]}), speculation.waves);
  }
}

// The model's own drafts are accepted at other rates. Of some 300 rounds, a share has a deviation of at most 0.03.
TEST_P(Pipeline, SyntheticAcceptanceKeepsToItsRates) {
  const std::vector<double> rates{1, 0.3, 0.2, 0};
  for (EngineOptions options : {Options(1, 4), Options(2, 4, kBatched), Options(2, 4, kWaves)}) {
    SCOPED_TRACE(fmt::format("{} stages, waves {}", options.pipeline_parallel_size, options.speculation.waves));
    options.speculation.synthetic_rates = rates;
    Engine engine(options);
    for (int seed = 0; seed < 4; ++seed)
      GenerateOne(engine, {.prompt = StoryPrompt(0), .seed = seed, .ignore_eos = true});
    const EngineStats stats = engine.Stats();
    EXPECT_EQ(stats.accepted_per_position.front(), stats.drafts);
    EXPECT_EQ(stats.accepted_per_position.back(), 0);
    for (const int i : {1, 2}) EXPECT_NEAR(1.0 * stats.accepted_per_position[i] / stats.drafts, rates[i], 0.08) << i;
  }
}

nlohmann::json SmallConfig() {
  auto config = nlohmann::json::parse(ReadTextFile(std::filesystem::path(kTinyModel) / "config.json"));
  for (const char* key : {"quantization_config", "indexer_types", "mlp_layer_types"}) config.erase(key);
  config.update({{"hidden_size", 128},
                 {"num_attention_heads", 2},
                 {"num_key_value_heads", 2},
                 {"intermediate_size", 64},
                 {"moe_intermediate_size", 64},
                 {"index_n_heads", 8},
                 {"index_topk", 8}});
  return config;
}

// Only layers 0, 1, 2, 6 and 10 have indexers.
TEST_P(Pipeline, CarriesSelectionsThroughRunsOfSharedLayers) {
  nlohmann::json config = SmallConfig();
  config["num_hidden_layers"] = 12;
  std::vector<std::string> partitions{"1,1,1,1,1,1,1,1,1,1,1,1", "3,2,3,4"};
  for (int cut = 1; cut < 12; ++cut) partitions.push_back(fmt::format("{},{}", cut, 12 - cut));
  ExpectOneRanksResults(config, partitions);
}

// It takes minutes: ask for it with --gtest_also_run_disabled_tests.
TEST_P(Pipeline, DISABLED_AllSplitsGiveOneRanksResults) {
  for (const char* partition : kTinySplits) {
    for (const int drafts : kDrafts) {
      for (const SpeculationOptions& speculation : {kBatched, kWaves}) {
        SCOPED_TRACE(fmt::format("{} with {} drafts, waves {}", partition, drafts, speculation.waves));
        Engine engine(Split(partition, drafts, speculation));
        ExpectSameResults(GenerateInTurn(engine, MixedRequests()), Expected());
      }
    }
  }
  nlohmann::json config = SmallConfig();
  config["num_hidden_layers"] = 12;
  std::vector<std::string> partitions;
  for (unsigned cuts = 1; cuts < 1U << 11; ++cuts) {
    std::vector<int> sizes{1};
    for (int layer = 0; layer < 11; ++layer) {
      if ((cuts >> layer & 1) != 0) sizes.push_back(0);
      ++sizes.back();
    }
    partitions.push_back(fmt::format("{}", fmt::join(sizes, ",")));
  }
  ExpectOneRanksResults(config, partitions);
}

TEST_P(Pipeline, RunsDeepSeek) {
  auto config = nlohmann::json::parse(ReadTextFile("bench/deepseek-v3.2/config.json"));
  config.erase("quantization_config");
  config.update({{"vocab_size", 1024},
                 {"hidden_size", 128},
                 {"num_hidden_layers", 3},
                 {"first_k_dense_replace", 1},
                 {"num_attention_heads", 2},
                 {"q_lora_rank", 128},
                 {"index_n_heads", 8},
                 {"index_topk", 8},
                 {"intermediate_size", 64},
                 {"moe_intermediate_size", 64},
                 {"n_routed_experts", 32}});
  ExpectOneRanksResults(config, {"1,2", "2,1"});
}

TEST_P(Pipeline, RunsMimo) {
  ExpectOneRanksResults(nlohmann::json::parse(R"({"model_type": "mimo", "vocab_size": 1024, "hidden_size": 128,
      "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2,
      "head_dim": 64, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1})"),
                        {"1,1"});
}

Request Endless() { return {.prompt = StoryPrompt(0), .ignore_eos = true}; }

TEST_P(Pipeline, DecodesWithGraphsAloneAndAllocatesNothing) {
  Ranks ranks = OpenAs<WatchedDevice>(3);
  std::vector<const WatchedDevice*> devices;
  devices.reserve(ranks.devices.size());
  for (const auto& device : ranks.devices) devices.push_back(dynamic_cast<WatchedDevice*>(device.get()));
  const auto sum = [&](auto counter) {
    size_t total = 0;
    for (const WatchedDevice* device : devices) total += device->*counter;
    return total;
  };
  Engine engine(Options(3, 3, kWaves), std::move(ranks));
  const size_t allocated = sum(&WatchedDevice::allocated);
  const size_t pinned = sum(&WatchedDevice::pinned_buffers);

  std::vector<size_t> operations;
  Generate(engine, {Penalized()}, [&](auto&&...) { operations.push_back(sum(&WatchedDevice::operations)); });
  EXPECT_EQ(operations.back(), operations.at(1));
  EXPECT_EQ(sum(&WatchedDevice::allocated), allocated);
  EXPECT_EQ(sum(&WatchedDevice::pinned_buffers), pinned);
}

TEST_P(Pipeline, AFailedRankEndsEveryRequestAndTheEngine) {
  for (int rank = 0; rank < 3; ++rank) {
    Ranks ranks = OpenAs<WatchedDevice>(3);
    auto& device = dynamic_cast<WatchedDevice&>(*ranks.devices[rank]);
    Engine engine(Options(3, 3), std::move(ranks));
    const std::string reason = fmt::format("rank {}: the device fell off the bus", rank);
    for (const Completion& result :
         Generate(engine, std::vector(5, Endless()), [&](auto&&...) { device.failing = true; })) {
      EXPECT_EQ(result.finish_reason, FinishReason::kError);
      EXPECT_EQ(result.error, reason);
    }
    EXPECT_EQ(engine.Failure(), reason);
  }
}

class FreezingDevice : public WatchedDevice {
 public:
  using WatchedDevice::WatchedDevice;

  void Upload(void* to, const void* from, size_t bytes) override {
    frozen.wait(true);
    WatchedDevice::Upload(to, from, bytes);
  }

  std::atomic<bool> frozen = false;
};

TEST_P(Pipeline, AStalledRankEndsEveryRequestAndTheEngine) {
  // One stage runs on the engine's own thread.
  for (const auto& [stages, reason] : {std::pair{3, "stalled at rank 0"}, {1, "a step has stalled"}}) {
    Ranks ranks = OpenAs<FreezingDevice>(stages);
    auto& device = dynamic_cast<FreezingDevice&>(*ranks.devices.front());
    EngineOptions options = Options(stages, 0);
    options.stall_timeout = std::chrono::milliseconds(300);
    Engine engine(options, std::move(ranks));
    device.frozen = true;
    EXPECT_THAT(GenerateOne(engine, Endless()).error, HasSubstr(reason));
    EXPECT_TRUE(engine.Failure());
    device.frozen = false;
    device.frozen.notify_all();
  }
}

TEST_P(Pipeline, ShutdownCancelsOpenRequests) {
  Completion result;
  {
    std::promise<void> started;
    EngineOptions options = Options(4, 3, kWaves);
    options.max_model_len = 8192;
    Engine engine(options);
    engine.Submit(Endless(), [&](Update update) {
      result.Add(std::move(update));
      if (result.updates.size() == 2) started.set_value();
    });
    started.get_future().wait();
  }
  EXPECT_EQ(result.finish_reason, FinishReason::kCancelled);
}

}  // namespace
}  // namespace winnow::test
