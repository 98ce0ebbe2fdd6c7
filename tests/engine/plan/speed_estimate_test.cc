#include "engine/plan/speed_estimate.h"

#include <gtest/gtest.h>

namespace winnow::test {
namespace {

struct MeasuredStep {
  const char* model;
  const char* card;
  double milliseconds;
  std::optional<LayerRange> layers;
  int sequences = 1;
  Shard shard;
};

// From docs/performance.md, at 8,192 tokens of context.
TEST(SpeedEstimate, IsNearWhatWasMeasured) {
  constexpr LayerRange kStage{30, 40};
  constexpr Shard kOneOfEight{.ranks = 8};
  const MeasuredStep steps[] = {
      {"glm-5.2-int4-int8mix", "H200", 1.165, kStage},
      {"glm-5.2-int4-int8mix", "H100", 1.494, kStage},
      {"glm-5.2-int4-int8mix", "H200", 14.11, kStage, 64},
      {"glm-5.2-int4-int8mix", "H100", 16.71, kStage, 64},
      {"glm-5.2-nvfp4", "H200", 1.668, kStage},
      {"glm-5.2-nvfp4", "H100", 2.149, kStage},
      {"glm-5.2-fp8", "H200", 3.785, {}, 1, kOneOfEight},
      {"glm-5.2-fp8", "H200", 23.58, {}, 32, kOneOfEight},
      {"glm-5.2-fp8", "H200", 4.240, {}, 1, {.ranks = 8, .context_ranks = 8}},
      {"glm-5.2-fp8", "H100", 2.465, LayerRange{30, 70}, 1, kOneOfEight},
      {"deepseek-v3.2", "H200", 0.710, LayerRange{30, 34}},
      {"glm-5.3-flash-nvfp4", "H200", 1.695, LayerRange{12, 24}},
      {"mimo-7b", "H200", 4.134},
  };
  for (const MeasuredStep& step : steps) {
    const Checkpoint checkpoint(std::filesystem::path("bench") / step.model, LoadFormat::kDummy);
    const double seconds = EstimateStepSeconds(checkpoint, {.layers = step.layers, .shard = step.shard},
                                               *FindCard(step.card), step.sequences, SpeedEstimate::kContext);
    EXPECT_NEAR(seconds * 1e3 / step.milliseconds, 1, 0.17) << step.model << ", measured at " << step.milliseconds;
  }
}

TEST(Cards, AreRecognisedInTheNamesThatCudaGives) {
  const auto name = [](const char* device) {
    const Card* card = RecogniseCard(device);
    return card != nullptr ? card->name : "";
  };
  EXPECT_EQ(name("NVIDIA H100 80GB HBM3"), "H100");
  EXPECT_EQ(name("NVIDIA GeForce RTX 3090 Ti"), "RTX3090");
  EXPECT_EQ(name("NVIDIA A100-SXM4-40GB"), "A100-40GB");
  EXPECT_EQ(name("NVIDIA RTX PRO 6000 Blackwell Workstation Edition"), "RTXPRO6000");
  EXPECT_EQ(name("NVIDIA RTX A4000"), "");
  EXPECT_EQ(name("NVIDIA H100 PCIe"), "");
}

}  // namespace
}  // namespace winnow::test
