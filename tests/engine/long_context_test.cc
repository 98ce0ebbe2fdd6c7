// The bundled model far beyond the positions that it was trained on. Only a GPU is quick enough.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <memory>
#include <random>

#include "engine/harness.h"
#include "engine/plan/memory_plan.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

class LongContext : public testing::Test {
 protected:
  void SetUp() override { SkipWithoutGpu(); }

  static EngineOptions Options(int context, int chunk) {
    EngineOptions options = TinyOptions(DeviceKind::kCuda, 3);
    options.hf_overrides = R"({"max_position_embeddings": 1048576})";
    options.max_model_len = context;
    options.max_num_seqs = 1;
    options.max_num_batched_tokens = chunk;
    return options;
  }

  // Stretches of the scored text, in random order.
  static Tokens Prompt(size_t length) {
    constexpr int kStretch = 200;
    const Tokens text = ExpectedScores().back().ids;
    std::mt19937 random;
    Tokens prompt;
    while (prompt.size() < length) {
      const auto first = text.begin() + static_cast<int>(random() % (text.size() - kStretch));
      prompt.insert(prompt.end(), first, first + kStretch);
    }
    prompt.resize(length);
    return prompt;
  }
};

TEST_F(LongContext, EndsWithTheSameLogprobsInChunksOfAnySize) {
  constexpr int kTokens = 300'000;
  constexpr int kCompared = 1000;
  const Request request{.prompt = Prompt(kTokens), .max_tokens = 0, .prompt_logprobs = 0};
  const auto last_logprobs = [&](int chunk) {
    Engine engine(Options(kTokens, chunk));
    const std::vector<Logprobs> all = GenerateOne(engine, request).prompt_logprobs;
    EXPECT_EQ(all.size(), kTokens - 1);
    std::array<double, kCompared> last{};
    for (int i = 0; i < kCompared; ++i) last[i] = all.at(kTokens - 1 - kCompared + i).chosen.logprob;
    return last;
  };
  const auto large = last_logprobs(8192);
  const auto small = last_logprobs(512);
  double mean = 0;
  double error = 0;
  for (int i = 0; i < kCompared; ++i) {
    mean += large[i] / kCompared;
    error += std::abs(large[i] - small[i]) / kCompared;
  }
  fmt::print("The last {} logprobs average {:.3f}, and differ by {:.3f}\n", kCompared, mean, error);
  EXPECT_LE(error, 0.10);
}

// Other programs on the GPU would disturb its count, and it is slow: ask for it with --gtest_also_run_disabled_tests.
TEST_F(LongContext, DISABLED_AMillionTokensStayWithinThePlan) {
  constexpr int kTokens = 1'000'000;
  constexpr int kAnswer = 16;
  const EngineOptions options = Options(kTokens + kAnswer, 8192);
  std::unique_ptr<Device> owned = OpenDevice(options.device);
  const Device& device = *owned;
  const DeviceMemory opened = device.Memory();
  const auto used = [&] { return static_cast<double>(opened.driver + opened.free - device.Memory().free); };
  const MemoryPlan plan = PlanMemory(options, OpenCheckpoint(options), std::array<const DeviceSpec*, 1>{&device});
  const auto planned = static_cast<double>(plan.ranks.at(0).Total());

  Engine engine(options, std::move(owned));
  const double ready = used();
  const Completion answer = GenerateOne(engine, {.prompt = Prompt(kTokens), .max_tokens = kAnswer, .ignore_eos = true});
  fmt::print("Planned {:.0f} MiB; used {:.0f} when ready, and {:.0f} at the end\n", planned / 0x1p20, ready / 0x1p20,
             used() / 0x1p20);
  EXPECT_EQ(answer.error, "");
  EXPECT_EQ(answer.tokens.size(), kAnswer);
  EXPECT_LE(used(), ready);
  EXPECT_NEAR(planned, ready, 0.02 * ready);
}

}  // namespace
}  // namespace winnow::test
