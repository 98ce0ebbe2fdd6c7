// GLM-5 and DeepSeek-V3.2, made from the bundled model's weights as tools/tiny_model/make_relatives.py makes them.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "checkpoint/edited_checkpoint.h"
#include "model/runner.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

// Moves each head's rows 2i and 2i + 1 to i and i + 32, so that half-split RoPE turns the pairs that were trained.
// A head is one block of FP8 rows, so the scales stay as they are.
void SplitPairs(OwnedTensor& tensor) {
  const std::string paired = tensor.bytes;
  const size_t rows = tensor.shape[0];
  const size_t row_bytes = paired.size() / rows;
  for (size_t head = 0; head < rows; head += kIndexDim) {
    for (size_t row = 0; row < kRopeDim; ++row) {
      const size_t to = head + row / 2 + row % 2 * (kRopeDim / 2);
      paired.copy(&tensor.bytes[to * row_bytes], row_bytes, (head + row) * row_bytes);
    }
  }
}

void StoreAsDeepSeek(const std::string& name, OwnedTensor& tensor) {
  if (tensor.shape.size() == 1) tensor.Assign(tensor.Floats(), "F32");
  for (const char* rotated : {"wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias"}) {
    if (name.ends_with(rotated)) SplitPairs(tensor);
  }
}

class RelativesTest : public OnEachDevice {
 protected:
  void Make(const std::string& relative) {
    const nlohmann::json recipe = nlohmann::json::parse(ReadTextFile("tests/data/relatives.json")).at(relative);
    model_.Patch("config.json", recipe.at("config").dump());
    auto& tensors = model_.tensors();
    for (const auto& copy : recipe.at("copies").items()) {
      const auto source = copy.value().get<std::string>();
      for (const auto& [name, tensor] : tensors) {
        if (name.starts_with(source)) tensors[copy.key() + name.substr(source.size())] = tensor;
      }
    }
    if (recipe.at("config").value("model_type", "") == "deepseek_v32") {
      for (auto& [name, tensor] : tensors) StoreAsDeepSeek(name, tensor);
    }
    model_.WriteTensors();
    cases_ = ReadScoredCases(recipe.at("scored"));
    ASSERT_EQ(cases_.size(), 2);
  }

  // A row at a time, so each round of drafts finds the rows that the last one left in the cache.
  void ExpectReferenceValues() {
    const auto device = OpenTestDevice(GetParam());
    for (const ScoredCase& scored : cases_) {
      ExpectWithinLimits(Score(*device, model_.path(), scored.ids, {.chunk = 1}), scored.expected);
    }
  }

  // Of the longer case.
  Scores ScoreWith(const char* config_patch, int draft_steps) {
    const std::string config = ReadTextFile(model_.path() / "config.json");
    model_.Patch("config.json", config_patch);
    Scores scores = Score(*OpenTestDevice(GetParam()), model_.path(), cases_.back().ids, {.draft_steps = draft_steps});
    model_.Write("config.json", config);
    return scores;
  }

  EditedCheckpoint model_;
  std::vector<ScoredCase> cases_;
};
WINNOW_TEST_ON_EACH_DEVICE(RelativesTest);

TEST_P(RelativesTest, Glm5MatchesTransformers) {
  Make("glm-5");
  ExpectReferenceValues();
}

TEST_P(RelativesTest, DeepSeekMatchesTransformers) {
  Make("deepseek-v3.2");
  ExpectReferenceValues();
}

// Shows that the limits would catch these mistakes in the code too.
TEST_P(RelativesTest, EachMistakeInDeepSeeksConfigBreaksALimit) {
  Make("deepseek-v3.2");
  const Scores& expected = cases_.back().expected;
  for (const char* mistake : {
           R"({"indexer_rope_interleave": true})",
           R"({"rope_scaling": {"original_max_position_embeddings": 1000000000}})",  // Slows no pair.
           R"({"rope_scaling": {"mscale_all_dim": null, "attention_factor": 1}})",
           R"({"n_group": 1})",
       }) {
    const double difference = CompareLogprobs(ScoreWith(mistake, 0).target, expected.target).mean;
    fmt::print("{:.3f} with {}\n", difference, mistake);
    EXPECT_GT(difference, kTargetLimit.mean) << mistake;
  }
  const Scores shared = ScoreWith(R"({"index_share_for_mtp_iteration": true})", kDraftSteps);
  const double difference = CompareLogprobs(shared.drafts.back(), expected.drafts.back()).mean;
  fmt::print("{:.3f} in the last draft if drafts write no cache\n", difference);
  EXPECT_GT(difference, kDraftLimit.mean);
}

}  // namespace
}  // namespace winnow::test
