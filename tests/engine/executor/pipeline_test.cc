// A pipeline gives one rank's tokens and logprobs, bit for bit. On a GPU, all its ranks share that GPU.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <memory>
#include <numeric>
#include <thread>
#include <utility>

#include "engine/harness.h"
#include "engine/watched_device.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;

constexpr int kContext = 192;
const SpeculationOptions kBatched{.adaptive = false, .waves = false};
const SpeculationOptions kWaves{.adaptive = false, .waves = true};

Request Penalized() {
  return Seeded(NoisyPrompt(3, 50), {.temperature = 1.5, .repetition_penalty = 1.5, .frequency_penalty = 2}, 30);
}

// The first crosses index_topk and a page's end, and the last ends at the context's limit.
std::vector<Request> PipelineRequests() {
  std::vector<Request> requests{Seeded(NoisyPrompt(0, 120), {}, 20), Penalized(),
                                Seeded(StoryPrompt(1), {.temperature = 1, .top_p = 0.9}, 30),
                                Seeded(NoisyPrompt(4, kContext - 9), {.temperature = 2}, std::nullopt)};
  requests[0].prompt_logprobs = 1;
  requests[2].logit_bias = Shared(std::map<int32_t, float>{{13, 8}, {300, 6}});
  return requests;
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

  // Each request alone with one stage, with no drafts and no graphs.
  static std::vector<Completion> Plainest(const std::vector<Request>& requests) {
    EngineOptions options = Options(1, 0);
    options.enforce_eager = true;
    Engine engine(options);
    return GenerateInTurn(engine, requests);
  }

  static const std::vector<Completion>& Expected() {
    static std::map<DeviceKind, std::vector<Completion>> by_device;
    std::vector<Completion>& completions = by_device[GetParam()];
    if (completions.empty()) completions = Plainest(PipelineRequests());
    return completions;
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

TEST_P(Pipeline, AnAdaptiveDepthGivesOneRanksResults) {
  for (const int stages : {2, 3, 4}) {
    SCOPED_TRACE(fmt::format("{} stages", stages));
    Engine engine(Options(stages, 7));
    ExpectSameResults(Generate(engine, PipelineRequests()), Expected());
    EXPECT_GT(engine.Stats().accepted_tokens, 0);
  }
}

TEST_P(Pipeline, WavesGiveOneRanksResults) {
  for (const auto& [stages, drafts] : {std::pair(2, 1), {4, 3}, {3, 7}}) {
    SCOPED_TRACE(fmt::format("{} stages with {} drafts", stages, drafts));
    EngineOptions options = Options(stages, drafts, kWaves);
    options.enforce_eager = drafts == 3;
    Engine engine(options);
    const std::vector<Completion> completions = GenerateInTurn(engine, PipelineRequests());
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

  const std::vector<Request> mixed = PipelineRequests();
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
  const std::vector<Completion> expected = Plainest(requests);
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

// It moves only when the test says so, so no slow machine can cause a stall.
struct ManualClock {
  static inline std::atomic<int> milliseconds = 0;

  static std::chrono::steady_clock::time_point Now() {
    return std::chrono::steady_clock::time_point(std::chrono::milliseconds(milliseconds.load()));
  }

  // The sleep lets the watchdog see the time pass. If it does not, the test is only weaker.
  static void Advance() {
    milliseconds += 50;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
};

class SluggishDevice : public WatchedDevice {
 public:
  using WatchedDevice::WatchedDevice;

  void Upload(void* to, const void* from, size_t bytes) override {
    if (slow) ManualClock::Advance();
    WatchedDevice::Upload(to, from, bytes);
  }

  std::atomic<bool> slow = false;
};

TEST_P(Pipeline, NeitherLongWorkNorRestIsAStall) {
  constexpr int kLongerMilliseconds = 4000;
  ManualClock::milliseconds = 0;
  EngineOptions options = Options(3, 0);
  options.stall_timeout = std::chrono::milliseconds(1500);
  options.stall_clock = ManualClock::Now;
  Ranks ranks = OpenAs<SluggishDevice>(3);
  auto& last = dynamic_cast<SluggishDevice&>(*ranks.devices.back());
  Engine engine(options, std::move(ranks));
  last.slow = true;
  // Some step is always waiting for the last stage.
  Generate(engine, std::vector(3, Endless()), [&](size_t index, auto& /*so_far*/, auto& ids) {
    if (ManualClock::milliseconds > kLongerMilliseconds) engine.Cancel(ids[index]);
  });
  ASSERT_EQ(engine.Failure(), std::nullopt);

  while (engine.Stats().cache_usage > 0) std::this_thread::yield();  // Until no step is in flight.
  for (const int end = ManualClock::milliseconds + kLongerMilliseconds; ManualClock::milliseconds < end;) {
    ManualClock::Advance();
  }
  EXPECT_EQ(engine.Failure(), std::nullopt);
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
