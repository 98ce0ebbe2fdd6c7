// The plan against a real GPU's own count, which other programs on it would disturb. It prints the figures from which
// the estimates in device/cuda/gpu_spec are set.
#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/file.h"
#include "engine/harness.h"
#include "engine/plan/memory_plan.h"
#include "engine/watched_device.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

constexpr int kLongestPrompt = 8192;

double Mebibytes(size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

// GLM-5.2's shapes with fewer layers and experts, in about 10 GiB.
class GpuMemory : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    SkipWithoutGpu();
    auto config = nlohmann::json::parse(ReadTextFile("bench/glm-5.2-fp8/config.json"));
    config.update({{"num_hidden_layers", 6}, {"n_routed_experts", 16}});
    folder_.Write("config.json", config.dump());
  }

  TempFolder folder_;
};
INSTANTIATE_TEST_SUITE_P(RealShapes, GpuMemory, testing::Bool(),
                         [](const auto& info) { return info.param ? "Graphs" : "Eager"; });

Request Filler(int prompt_tokens, int max_tokens) {
  Tokens prompt(prompt_tokens);
  std::iota(prompt.begin(), prompt.end(), 0);
  return {.prompt = prompt,
          .sampling = {.temperature = 1, .top_p = 0.9, .presence_penalty = 0.1},
          .max_tokens = max_tokens,
          .ignore_eos = true,
          .logprobs = 2};
}

TEST_P(GpuMemory, IsAsPlannedAndDoesNotGrow) {
  const EngineOptions options{.model = folder_.path(),
                              .dummy_weights = true,
                              .max_model_len = kLongestPrompt,
                              .max_num_seqs = 256,
                              .max_num_batched_tokens = 2048,
                              .num_gpu_blocks_override = CeilDiv(kLongestPrompt, kPageTokens),
                              .enforce_eager = !GetParam(),
                              .num_speculative_tokens = 3};
  auto owned = std::make_unique<WatchedDevice>(DeviceKind::kCuda);
  const WatchedDevice& device = *owned;
  const DeviceMemory opened = device.Memory();
  const auto used = [&] { return opened.driver + opened.free - device.Memory().free; };
  const Checkpoint checkpoint(options.model, LoadFormat::kDummy);
  const RankPlan plan = PlanMemory(options, checkpoint, std::array<const DeviceSpec*, 1>{&device}).ranks.at(0);

  Engine engine(options, std::move(owned));
  const size_t ready = used();
  const double unseen = Mebibytes(ready) - Mebibytes(opened.driver + device.allocated);
  fmt::print("{}: planned {:.0f} MiB, used {:.0f}\n", device.Name(), Mebibytes(plan.Total()), Mebibytes(ready));
  fmt::print("Opening took {:.0f} MiB and counts as {:.0f}; a described H100's takes {:.0f}\n",
             Mebibytes(opened.total - opened.free), Mebibytes(opened.driver),
             Mebibytes(DescribeGpu(opened.total, 90)->Memory().driver));
  fmt::print("Rounding and {} graphs of {} kernels took {:.1f} MiB; planned were {:.1f}, and {:.1f} for {} kernels\n",
             device.graphs.load(), device.graph_kernels.load(), unseen, Mebibytes(plan.driver - opened.driver),
             Mebibytes(plan.graphs), plan.graphs / device.GraphBytes(1));
  EXPECT_NEAR(Mebibytes(plan.Total()), Mebibytes(ready), 0.02 * Mebibytes(ready));

  // The longest prompt fills the cache alone. Then come steps of every size, and more requests than the cache holds.
  Request longest = Filler(kLongestPrompt - 4, 4);
  longest.prompt_logprobs = 1;
  EXPECT_EQ(GenerateOne(engine, longest).tokens.size(), 4);
  for (int tokens = 1; tokens < 2048; tokens += (tokens + 1) / 2) GenerateOne(engine, Filler(tokens, 2));
  for (const Completion& result : Generate(engine, std::vector(100, Filler(56, 16)))) EXPECT_EQ(result.error, "");
  EXPECT_GT(engine.Stats().preemptions, 0);
  EXPECT_LE(Mebibytes(used()), Mebibytes(ready));
}

}  // namespace
}  // namespace winnow::test
