#include "model/stage.h"

#include <gtest/gtest.h>

#include "checkpoint/edited_checkpoint.h"
#include "model/bytes_read.h"
#include "model/model_memory.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

constexpr const char* kGlm = "bench/glm-5.2-fp8";

ModelOptions Options(std::optional<LayerRange> layers = std::nullopt, bool drafts = false) {
  return {.layers = layers, .drafts = drafts, .rows = 2048, .logit_rows = 8, .context = 1 << 20};
}

testing::AssertionResult Mentions(const std::string& message, const std::string& part) {
  return testing::AssertionResult(message.find(part) != std::string::npos) << message;
}

class PlanTest : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(PlanTest);

TEST_P(PlanTest, CountsGlmFromItsConfig) {
  const auto device = OpenTestDevice(GetParam());
  const Checkpoint glm(kGlm, LoadFormat::kDummy);
  const ModelMemory target = PlanModel(glm, Options(), *device);
  const ModelMemory whole = PlanModel(glm, Options(std::nullopt, true), *device);
  EXPECT_EQ(target.page, kPageTokens * (78 * 1152 + 21 * 132));
  EXPECT_EQ(whole.page - target.page, kPageTokens * (1152 + 132));
  // The weights stay quantised, so they take about what the files do.
  EXPECT_NEAR(static_cast<double>(whole.weights), 755.6e9, 0.01 * 755.6e9);
  // Scoring 2,048 rows against a million keys at once would take 8 GiB.
  EXPECT_LT(whole.activations, size_t{1} << 30);

  // Split in two, only the embedding that drafts need is held twice, with the few bytes of RoPE's frequencies.
  const size_t split = PlanModel(glm, Options(LayerRange{0, 40}, true), *device).weights +
                       PlanModel(glm, Options(LayerRange{40, 78}, true), *device).weights;
  EXPECT_EQ(split - whole.weights, size_t{154880} * 6144 * 2 + 256);
}

TEST_P(PlanTest, CountsDeepSeekFromItsConfig) {
  const auto device = OpenTestDevice(GetParam());
  const ModelMemory whole =
      PlanModel(Checkpoint("bench/deepseek-v3.2", LoadFormat::kDummy), Options(std::nullopt, true), *device);
  EXPECT_EQ(whole.page, kPageTokens * 62 * (1152 + 132));
  // The files take 689.5 GB, of which 3.7 are the MTP layer's copies of the embedding and head.
  EXPECT_NEAR(static_cast<double>(whole.weights), 685.8e9, 0.01 * 685.8e9);
}

TEST(Stage, RefusesSizesBeyondTheDevicesByName) {
  for (const std::string setting :
       {R"("kv_lora_rank": 256)", R"("qk_rope_head_dim": 32)", R"("index_head_dim": 64)", R"("index_n_heads": 65)",
        R"("n_routed_experts": 513)", R"("num_experts_per_tok": 16, "n_routed_experts": 32)",
        R"("n_group": 64, "n_routed_experts": 128)", R"("hidden_size": 200)", R"("q_lora_rank": 96)",
        R"("qk_nope_head_dim": 96)", R"("v_head_dim": 96)", R"("intermediate_size": 96)",
        R"("moe_intermediate_size": 96)"}) {
    const Checkpoint checkpoint(EditedCheckpoint("{" + setting + "}").path(), LoadFormat::kDummy);
    const std::string key = setting.substr(1, setting.find('"', 1) - 1);
    EXPECT_TRUE(Mentions(ErrorOf([&] { Stage(checkpoint, Options()); }), "config.json: " + key));
  }
}

TEST(Stage, RefusesLayersThatDoNotExist) {
  const Checkpoint tiny(kTinyModel);
  for (const LayerRange layers : {LayerRange{-1, 2}, LayerRange{2, 2}, LayerRange{3, 5}}) {
    EXPECT_TRUE(Mentions(ErrorOf([&] { Stage(tiny, Options(layers)); }), "not a range within the model's 0:4"));
  }
}

TEST(Stage, RefusesExpertsOfTwoFormatsInOneLayer) {
  EditedCheckpoint edited;
  const std::string odd = "model.layers.2.mlp.experts.5.up_proj";
  edited.Dequantize(odd);
  edited.WriteTensors();
  const auto device = OpenDevice({.kind = DeviceKind::kCpu});
  EXPECT_TRUE(Mentions(ErrorOf([&] { PlanModel(Checkpoint(edited.path()), Options(), *device); }), odd));
}

TEST(FloorBytes, CountsGlmByItsParts) {
  const Checkpoint glm(kGlm, LoadFormat::kDummy);
  const auto floor = [&](LayerRange layers, const StepShape& step) {
    return static_cast<double>(FloorBytes(glm, Options(layers, true), step));
  };
  constexpr double kFp8 = 1 + 4.0 / (128 * 128);  // A code and its share of a scale.
  constexpr double kExpert = 3 * 2048 * 6144 * kFp8;
  constexpr double kAttention = (2048 * 6144 + 16384 * 2048 + 576 * 6144 + 28672 * 512 + 6144 * 16384) * kFp8;
  constexpr double kSelected = 2048 * 1152;
  constexpr double kLayer = kAttention + kSelected + 256 * 6144 * 2 + 9 * kExpert;
  constexpr double kIndexKeys = 8193 * 132;
  constexpr double kIndexer = (4096 * 2048 + 128 * 6144) * kFp8 + 32 * 6144 * 2 + kIndexKeys;
  constexpr double kHead = 154880.0 * 6144 * 2;
  constexpr double kNorms = 250e3;  // Left out above: 30 KB a layer.

  const double stage = floor({30, 34}, {.context = 8192, .distinct_experts = 8});
  EXPECT_NEAR(stage, 4 * kLayer + kIndexer, kNorms);
  EXPECT_NEAR(floor({30, 34}, {.sequences = 4, .context = 8192, .distinct_experts = 30.5}) - stage,
              4 * (22.5 * kExpert + 3 * kSelected) + 3 * kIndexKeys, 1);

  const double tail = floor({77, 78}, {.context = 8192, .distinct_experts = 8});
  EXPECT_NEAR(tail, kLayer + kHead, kNorms);
  EXPECT_NEAR(floor({77, 78}, {.context = 8192, .distinct_experts = 8, .drafts = 3}) - tail,
              3 * (6144.0 * 12288 * 2 + kLayer + kHead) + kIndexer, kNorms);
}

}  // namespace
}  // namespace winnow::test
