// Llama, Qwen2 and MiMo with the random weights that tools/tiny_model/make_dense.py describes, against transformers.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/random.h"
#include "checkpoint/edited_checkpoint.h"
#include "model/bytes_read.h"
#include "model/model_memory.h"
#include "model/runner.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;

// Nothing here is chosen by a top-k, so only rounding separates us from float32: a few steps of 2^-9 in each of some
// twenty places, on logits of deviation 1. The limit on the worst row catches mistakes in the first rows alone.
constexpr double kMeanLimit = 0.02;
constexpr double kWorstLimit = 0.10;

double WorstDifference(const std::vector<float>& a, const std::vector<float>& b) {
  float worst = 0;
  for (size_t i = 0; i < a.size(); ++i) worst = std::max(worst, std::abs(a[i] - b.at(i)));
  return worst;
}

void ExpectClose(const std::string& name, const std::vector<float>& actual, const std::vector<float>& expected) {
  const double mean = CompareLogprobs(actual, expected).mean;
  const double worst = WorstDifference(actual, expected);
  fmt::print("{}: logprobs differ by {:.4f}, and at most {:.4f}\n", name, mean, worst);
  EXPECT_LE(mean, kMeanLimit) << name;
  EXPECT_LE(worst, kWorstLimit) << name;
}

class DenseModel {
 public:
  explicit DenseModel(const std::string& name) {
    const nlohmann::json recipe = nlohmann::json::parse(ReadTextFile("tests/data/dense.json")).at(name);
    config = recipe.at("config");
    scored = ReadScoredCases(recipe.at("scored")).at(0);
    for (uint64_t index = 0; const auto& entry : recipe.at("tensors")) {
      OwnedTensor& tensor = tensors[entry.at("name")];
      entry.at("shape").get_to(tensor.shape);
      const float mean = entry.at("mean");
      const float deviation = entry.at("deviation");
      std::vector<float> values(tensor.shape[0] * (tensor.shape.size() > 1 ? tensor.shape[1] : 1));
      for (size_t i = 0; i < values.size(); ++i) values[i] = RandomNormal(index << 32, i) * deviation + mean;
      tensor.Assign(values, "BF16");
      ++index;
    }
  }

  nlohmann::json config;
  std::map<std::string, OwnedTensor> tensors;
  ScoredCase scored;

  const std::filesystem::path& Write() const {
    folder_.Write("config.json", config.dump());
    folder_.Write("model.safetensors", Serialize(tensors));
    return folder_.path();
  }

 private:
  TempFolder folder_;
};

class DenseTest : public OnEachDevice {
 protected:
  static Scores Run(const DenseModel& model, const RunOptions& options = {.draft_steps = 0}) {
    return Score(*OpenTestDevice(GetParam()), model.Write(), model.scored.ids, options);
  }
};
WINNOW_TEST_ON_EACH_DEVICE(DenseTest);

TEST_P(DenseTest, MatchesTransformers) {
  for (const char* name : {"llama-2", "llama-3", "qwen2", "mimo"}) {
    const DenseModel model(name);
    ExpectClose(name, Run(model).target, model.scored.expected.target);
  }
}

// A row at a time, so each round of drafts finds the rows that the last one left in the cache.
TEST_P(DenseTest, MimosDraftsMatchTheOracle) {
  DenseModel model("mimo");
  constexpr size_t kTokens = 70;  // Past a page's end.
  model.scored.ids.resize(kTokens);
  const Scores scores = Run(model, {.chunk = 1});
  for (size_t step = 0; step < kDraftSteps; ++step) {
    std::vector<float> expected = model.scored.expected.drafts.at(step);
    expected.resize(kTokens - 2 - step);
    ExpectClose(fmt::format("draft {}", step), scores.drafts.at(step), expected);
  }
}

TEST_P(DenseTest, ChunksStagesAndGraphsChangeNoBit) {
  const DenseModel model("mimo");
  const Scores whole = Run(model, {.draft_steps = 1});
  EXPECT_EQ(Run(model, {.chunk = 37, .cuts = {1}, .draft_steps = 1, .graph = true}), whole);
}

TEST_P(DenseTest, PagesBeyond4GiBChangeNoBit) {
  const auto device = OpenTestDevice(GetParam());
  if (!device->IsGpu() || device->Memory().free < size_t{30} << 30) GTEST_SKIP() << "It needs a large GPU.";
  const DenseModel model("mimo");
  const GqaConfig gqa = Checkpoint(model.Write()).config().gqa;
  const size_t page_values = KvCache{.heads = gqa.kv_heads, .head_dim = gqa.head_dim}.PageBytes() / sizeof(Bf16);
  for (const int chunk : {4, 2048}) {
    const auto far_page = static_cast<int>((size_t{1} << 32) / page_values);
    EXPECT_EQ(Run(model, {.chunk = chunk, .draft_steps = 0, .far_page = far_page}),
              Run(model, {.chunk = chunk, .draft_steps = 0}));
  }
}

// E4M3 rounds by up to 2^-4, which is 16 times as much as BF16.
TEST_P(DenseTest, AnFp8CacheStaysClose) {
  const DenseModel model("qwen2");
  const Scores scores = Run(model, {.draft_steps = 0, .cache_format = CacheFormat::kFp8});
  const LogprobError error = CompareLogprobs(scores.target, model.scored.expected.target);
  fmt::print("logprobs differ by {}\n", error.Text());
  EXPECT_GT(error.mean, kMeanLimit);
  EXPECT_TRUE(error.IsWithin(kTargetLimit));
}

// Keys too large for E4M3 and values too small give the same scores, since each token brings its own scales.
TEST_P(DenseTest, AnFp8CacheIsAsExactAtAnyScale) {
  DenseModel model("llama-2");
  const RunOptions fp8{.draft_steps = 0, .cache_format = CacheFormat::kFp8};
  const Scores plain = Run(model, fp8);
  const std::string prefix = "model.layers.1.self_attn.";
  for (const auto& [module, factor] :
       {std::pair{"k_proj", 0x1p10F}, {"q_proj", 0x1p-10F}, {"v_proj", 0x1p-12F}, {"o_proj", 0x1p12F}}) {
    model.tensors.at(prefix + module + ".weight").Scale(factor);
  }
  EXPECT_EQ(Run(model, fp8), plain);
}

TEST_P(DenseTest, ATiedHeadIsTheEmbeddingWhateverElseIsStored) {
  DenseModel model("llama-3");
  const Scores without = Run(model);
  OwnedTensor& head = model.tensors["lm_head.weight"] = model.tensors.at("model.embed_tokens.weight");
  std::ranges::fill(head.bytes, '\0');
  EXPECT_EQ(Run(model), without);
}

// The weights that F16 cannot hold exactly are below 2^-17.
TEST_P(DenseTest, F16WeightsAndEmbeddingsMatchToo) {
  DenseModel model("llama-3");
  for (auto& [name, tensor] : model.tensors) {
    const std::vector<float> values = tensor.Floats();
    tensor.dtype = "F16";
    for (size_t i = 0; i < values.size(); ++i) {
      const F16 half = ToF16(values[i]);
      std::memcpy(&tensor.bytes[i * sizeof(half)], &half, sizeof(half));
    }
  }
  ExpectClose("F16", Run(model).target, model.scored.expected.target);
}

// Shows that the limits would catch these mistakes in the code too.
TEST(DenseMistakes, EachRopeScalingMatters) {
  const auto device = OpenDevice({.kind = DeviceKind::kCpu});
  for (const auto& [name, mistake] : {std::pair{"llama-2", R"({"rope_scaling": null})"},
                                      {"llama-3", R"({"rope_scaling": {"high_freq_factor": 1.001}})"},
                                      {"qwen2", R"({"rope_scaling": {"attention_factor": 1}})"},
                                      {"qwen2", R"({"rope_scaling": {"original_max_position_embeddings": 1024}})"}}) {
    DenseModel model(name);
    model.config.merge_patch(nlohmann::json::parse(mistake));
    const Scores scores = Score(*device, model.Write(), model.scored.ids, {.draft_steps = 0});
    EXPECT_GT(CompareLogprobs(scores.target, model.scored.expected.target).mean, 2 * kMeanLimit) << mistake;
  }
}

TEST(DenseCheckpoint, NamesWhatIsMissingOrStrange) {
  DenseModel model("mimo");
  const auto error = [&] { return ErrorOf([&] { Checkpoint(model.Write()).RequireDraftLayer(); }); };
  std::erase_if(model.tensors, [](const auto& entry) { return entry.first.starts_with("model.mtp_layers."); });
  EXPECT_THAT(error(), HasSubstr("cannot draft with MTP: it has no model.mtp_layers.0.* tensors"));
  model.tensors["model.layers.0.self_attn.o_proj.bias"] = model.tensors.at("model.norm.weight");
  EXPECT_THAT(error(), HasSubstr("o_proj.bias"));
  model.tensors.erase("model.layers.1.self_attn.k_proj.bias");
  EXPECT_THAT(error(), HasSubstr("model.layers.1.self_attn.k_proj.bias is missing"));
}

TEST(DenseStage, RefusesWhatTheDevicesCannotRun) {
  DenseModel model("llama-2");
  const auto error = [&](const ModelOptions& options) {
    return ErrorOf([&] { Stage(Checkpoint(model.Write(), LoadFormat::kDummy), options); });
  };
  EXPECT_THAT(error({.drafts = true}), HasSubstr("cannot draft with MTP"));
  model.config["num_attention_heads"] = 4;
  EXPECT_THAT(error({}), HasSubstr("config.json: head_dim is 32; it must be 64 or 128"));
}

TEST_P(DenseTest, PlansMimoFromItsConfig) {
  const auto device = OpenTestDevice(GetParam());
  const Checkpoint mimo("bench/mimo-7b", LoadFormat::kDummy);
  ModelOptions options{.drafts = true, .rows = 8192, .logit_rows = 8, .context = 32768};
  const ModelMemory memory = PlanModel(mimo, options, *device);
  EXPECT_EQ(memory.page, kPageTokens * (147'456 + 4096));
  EXPECT_NEAR(static_cast<double>(memory.weights), 2 * 7'833'409'536.0, 2e6);  // Vectors are held as FP32.

  options.cache_format = CacheFormat::kFp8;
  options.context = 1 << 20;
  const ModelMemory longer = PlanModel(mimo, options, *device);
  EXPECT_EQ(longer.page, memory.page / 2 + size_t{kPageTokens} * 37 * 8 * 2 * sizeof(Bf16));  // Each head's two scales.
  EXPECT_EQ(longer.activations + longer.workspace, memory.activations + memory.workspace);
}

TEST(FloorBytes, CountsMimoByItsParts) {
  const Checkpoint mimo("bench/mimo-7b", LoadFormat::kDummy);
  const auto floor = [&](LayerRange layers, const StepShape& step) {
    return FloorBytes(mimo, {.layers = layers, .drafts = true}, step);
  };
  constexpr size_t kVector = size_t{2} * 4096;
  constexpr size_t kLayer = kVector * (2 * 4096 + 2 * 1024 + 3 * 11008 + 2) + size_t{2} * 6144;
  constexpr size_t kToken = 4096;
  constexpr size_t kHead = kVector * 151680;

  EXPECT_EQ(floor({4, 14}, {.sequences = 3, .rows = 2, .context = 8000}), 10 * (kLayer + kToken * 3 * 8002));
  const size_t tail = floor({35, 36}, {.context = 8000});
  EXPECT_EQ(tail, kLayer + kToken * 8001 + kVector + kHead);
  EXPECT_EQ(floor({35, 36}, {.context = 8000, .drafts = 2}) - tail,
            2 * (kVector * (4 + 8192) + kLayer + kToken * 8001 + kHead));
}

}  // namespace
}  // namespace winnow::test
