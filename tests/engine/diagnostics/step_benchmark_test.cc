// What the benchmark runs and reports. Its times are only checked for being consistent.
#include "engine/diagnostics/step_benchmark.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "support/devices.h"
#include "support/files.h"

namespace winnow::test {
namespace {

class StepBenchmark : public OnEachDevice {
 protected:
  // The folder holds config.json alone.
  StepBenchmark() { folder_.Write("config.json", ReadTextFile(std::filesystem::path(kTinyModel) / "config.json")); }

  StepTiming Run(const TimedStep& step, int drafts = 0) {
    return BenchmarkStep({.model = folder_.path(),
                          .dummy_weights = true,
                          .device = TestOptions(GetParam()),
                          .max_num_batched_tokens = 96,
                          .num_speculative_tokens = drafts},
                         step);
  }

  TempFolder folder_;
};
WINNOW_TEST_ON_EACH_DEVICE(StepBenchmark);

TEST_P(StepBenchmark, TimesAStageOnRowsThatRouteIndependently) {
  const StepTiming timing = Run({.layers = {{1, 3}}, .context = 300, .batch = 2, .rows = 2});
  ASSERT_EQ(timing.repeats_ms.size(), 3);
  const auto [fastest, slowest] = std::ranges::minmax(timing.repeats_ms);
  EXPECT_GT(fastest, 0);
  EXPECT_THAT(timing.repeats_ms, testing::Contains(timing.ms_per_step));
  EXPECT_EQ(timing.spread_ms, slowest - fastest);
  EXPECT_GE(timing.steps, 50);
  EXPECT_GT(timing.read_gb_per_s, 0);
  EXPECT_GT(timing.kernels_per_layer.value(), 1);
  // Four rows that each take 2 of 8 experts at random reach 5.5 of them. Two rows would reach 3.5.
  EXPECT_NEAR(timing.distinct_experts, 5.5, 0.9);
}

TEST_P(StepBenchmark, CountsTheDraftsInARound) {
  // This stage starts on a layer that reuses a selection, and ends with the head.
  const TimedStep round{.layers = {{3, 4}}, .context = 200, .rows = 3};
  const StepTiming verification = Run(round);
  const StepTiming whole = Run(round, 2);
  EXPECT_GT(whole.kernels_per_layer.value(), 2 * verification.kernels_per_layer.value());
  EXPECT_GT(whole.floor_bytes, 2 * verification.floor_bytes);
}

TEST_P(StepBenchmark, TimesAPrefillInChunks) {
  const StepTiming timing = Run({.context = 70, .batch = 2, .prefill = true, .steps = 2}, 2);
  EXPECT_EQ(timing.steps, 2);
  EXPECT_GT(timing.ms_per_step, 0);
  EXPECT_GT(timing.distinct_experts, 6);
  EXPECT_EQ(timing.kernels_per_layer, std::nullopt);
}

TEST_P(StepBenchmark, RefusesAStepThatMakesNoSense) {
  const auto expect_refusal = [&](const TimedStep& step, int drafts, const char* words) {
    EXPECT_THAT([&] { Run(step, drafts); }, testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
  };
  expect_refusal({.layers = {{2, 5}}}, 0, "2:5");
  expect_refusal({.context = 0}, 0, "--context");
  expect_refusal({.context = 32769}, 0, "--context");
  expect_refusal({.batch = 0}, 0, "--batch");
  expect_refusal({.rows = 0}, 0, "--rows");
  expect_refusal({.steps = 0}, 0, "--steps");
  expect_refusal({.sampling = {.top_p = 0}}, 0, "top_p");
  expect_refusal({.rows = 2, .prefill = true}, 0, "--rows");
  expect_refusal({.rows = 2}, 3, "has 4 rows");
  expect_refusal({.context = 32768, .batch = 30000}, 0, "does not fit");
}

}  // namespace
}  // namespace winnow::test
