// Steps that have both decode rows and prefill: how they are split, and which graphs they run from.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <tuple>

#include "engine/executor/graph_sizes.h"
#include "engine/harness.h"
#include "engine/scheduler/scheduler.h"
#include "engine/watched_device.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

// A GPU that makes full use of its freedom in large passes.
class RoundingDevice : public WatchedDevice {
 public:
  explicit RoundingDevice(DeviceKind kind) : WatchedDevice(kind) {
    if (!IsGpu()) gpu_memory = DeviceMemory{.total = size_t{8} << 30, .free = size_t{8} << 30};
  }

  using WatchedDevice::Run;
  void Run(std::span<const Op> ops) override {
    std::vector<Op> rounded(ops.begin(), ops.end());
    for (Op& op : rounded) {
      auto* attend = std::get_if<MlaOp>(&op);
      if (attend == nullptr || attend->rows.count <= kMaxExactRows) continue;
      attend->scale *= 1.01F;
      ++large_passes;
    }
    WatchedDevice::Run(rounded);
  }

  std::atomic<int> large_passes = 0;
};

class OddTokensAtTimes : public MaskSource {
 public:
  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    std::ranges::fill(mask, (output.size() + drafts.size()) % 7 == 0 ? 0xAAAAAAAA : ~0U);
  }
};

Request Stream(int story, bool masked) {
  return {.prompt = StoryPrompt(story),
          .sampling = {.temperature = 1},
          .seed = story,
          .max_tokens = 40,
          .ignore_eos = true,
          .logprobs = 1,
          .mask_source = masked ? std::make_shared<OddTokensAtTimes>() : nullptr};
}

class MixedStep : public OnEachDevice {
 protected:
  static EngineOptions Options(int stages, int ranks) {
    EngineOptions options = TinyOptions(GetParam(), 3);
    options.pipeline_parallel_size = stages;
    options.tensor_parallel_size = ranks;
    options.device_ids.assign(options.RankCount(), 0);
    options.stall_timeout = EngineOptions::kCpuStallTimeout;
    options.max_num_batched_tokens = 300;
    return options;
  }

  // A long prompt arrives while the streams decode. Its first chunk is large, and its second small enough to join them.
  static void ExpectUndisturbedStreams(Engine& engine, const std::vector<Request>& streams) {
    const std::vector<Completion> expected = Generate(engine, streams);
    Request intruder = Stream(0, /*masked=*/true);
    intruder.prompt = NoisyPrompt(0, 320);
    intruder.max_tokens = 2;
    std::promise<Update> last;
    const auto intrude = [&](size_t index, const Completion& so_far, auto&&) {
      if (index > 0 || so_far.updates.size() != 2) return;
      engine.Submit(intruder, [&](const Update& update) {
        if (update.finish_reason) last.set_value(update);
      });
    };
    ExpectSameResults(Generate(engine, streams, intrude), expected);
    EXPECT_EQ(last.get_future().get().finish_reason, FinishReason::kLength);
  }
};
WINNOW_TEST_ON_EACH_DEVICE(MixedStep);

TEST_P(MixedStep, KeepsDecodeRowsOutOfLargePasses) {
  // With four stages, the drafts go as waves.
  for (const int stages : {1, 2, 4}) {
    SCOPED_TRACE(fmt::format("{} stages", stages));
    Ranks ranks;
    for (int i = 0; i < stages; ++i) {
      ranks.devices.push_back(std::make_unique<RoundingDevice>(GetParam()));
      ranks.hardware.push_back(ranks.devices.front().get());
    }
    const auto& first = dynamic_cast<RoundingDevice&>(*ranks.devices.front());
    EngineOptions options = Options(stages, 1);
    if (stages == 2) options.layer_partition = "2,2";
    Engine engine(options, std::move(ranks));
    const int at_start = first.large_passes;
    ExpectUndisturbedStreams(engine, {Stream(1, /*masked=*/false), Stream(2, /*masked=*/true)});
    EXPECT_EQ(first.large_passes - at_start, 4 / stages) << "One for each of its layers.";
  }
}

TEST_P(MixedStep, LeavesStreamsTheirBitsOnTwoRanks) {
  Engine engine(Options(1, 2));
  ExpectUndisturbedStreams(engine, {Stream(1, /*masked=*/false), Stream(2, /*masked=*/true)});
}

TEST_P(MixedStep, EachGraphModeSavesItsOwnLaunchesAndChangesNoBit) {
  struct Run {
    std::vector<Completion> completions;
    int prefill = 0;  // Operations launched directly, for a prompt of 37 tokens...
    int decode = 0;   // ...and in a decode step.
  };
  const auto run = [](GraphMode mode) {
    auto owned = std::make_unique<WatchedDevice>(GetParam());
    const WatchedDevice& device = *owned;
    EngineOptions options = TinyOptions(GetParam(), 3);
    options.cudagraph_mode = mode;
    options.max_num_batched_tokens = 50;
    Engine engine(options, std::move(owned));

    Run result{.prefill = -device.operations};
    GenerateOne(engine, {.prompt = NoisyPrompt(0, 37), .max_tokens = 1});
    result.prefill += device.operations;
    std::vector<int> counts;
    Generate(engine, {Stream(0, /*masked=*/false)}, [&](auto&&...) { counts.push_back(device.operations); });
    result.decode = counts.at(2) - counts.at(1);

    std::vector<Request> requests{Stream(1, /*masked=*/false), Stream(2, /*masked=*/true), Stream(3, /*masked=*/false)};
    requests[2].prompt = NoisyPrompt(1, 141);
    requests[2].prompt_logprobs = 1;
    result.completions = Generate(engine, requests);
    return result;
  };
  constexpr int kBetweenPieces = 7;  // Four to sample and accept, and three to keep up the draft layer's cache.
  const Run eager = run(GraphMode::kNone);
  EXPECT_GT(std::min(eager.prefill, eager.decode), 5 * kBetweenPieces);
  for (const auto& [mode, prefill, decode] : {std::tuple{GraphMode::kPiecewise, kBetweenPieces, kBetweenPieces},
                                              {GraphMode::kFullDecodeOnly, eager.prefill, 0},
                                              {GraphMode::kFullAndPiecewise, kBetweenPieces, 0}}) {
    SCOPED_TRACE(NameOf(mode));
    const Run result = run(mode);
    ExpectSameResults(result.completions, eager.completions);
    EXPECT_EQ(result.prefill, prefill);
    EXPECT_EQ(result.decode, decode);
  }
}

TEST(GraphSizes, PadNoStepPastTheExactRows) {
  for (int chain = 1; chain <= 9; ++chain) {
    const GraphSizes sizes({.slots = 1024, .rows = 16384, .chain = chain, .graphs = GraphMode::kFullAndPiecewise},
                           /*last_stage=*/true);
    const int rows = kMaxExactRows / chain * chain;
    EXPECT_EQ(std::ranges::lower_bound(sizes.whole, rows, {}, &StepSize::rows)->rows, rows);
    EXPECT_EQ(*std::ranges::lower_bound(sizes.forward, kMaxExactRows), kMaxExactRows);
  }
}

TEST(Chunks, WithOffloadedExpertsShortPromptsTakeSmallSteps) {
  const auto first_rows = [](bool offloads, const std::vector<int>& prompts) {
    Scheduler scheduler({.slots = 4, .rows = 2048, .context = 1024, .pages = 64, .offloads = offloads});
    for (RequestId id = 0; const int length : prompts) {
      scheduler.Add(++id, Sequence({.prompt = Tokens(length)}, {.vocabulary = 8, .max_model_len = 1024}, 0));
    }
    return StepSize::Of(scheduler.Plan().value_or(Step{})).rows;
  };
  EXPECT_EQ(first_rows(true, {512}), kMaxExactRows);
  EXPECT_EQ(first_rows(true, {150, 150}), kMaxExactRows);
  EXPECT_EQ(first_rows(true, {513}), 513);
  EXPECT_EQ(first_rows(true, {300, 300}), 600);
  EXPECT_EQ(first_rows(false, {512}), 512);
}

}  // namespace
}  // namespace winnow::test
