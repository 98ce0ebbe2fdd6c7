#include "checkpoint/config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "checkpoint/checkpoint.h"
#include "checkpoint/edited_checkpoint.h"

namespace winnow::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

const fs::path kPublished = fs::path(kSharedFolder) / "configs";

ModelConfig Patched(std::string_view patch) { return ReadModelConfig(EditedCheckpoint(patch).path()); }

// A letter for each layer: F for full or S for shared, in lower case if the layer is dense.
std::string Layers(const Architecture& config) {
  std::string letters;
  for (const LayerKind kind : config.layers) letters += (kind.indexer ? "fF" : "sS")[kind.ffn == FfnKind::kMoe ? 1 : 0];
  return letters;
}

std::vector<Module> AllModules(const Architecture& config) {
  std::vector<Module> modules = ListTargetModules(config);
  for (const Module& module : ListDraftModules(config)) modules.push_back(module);
  return modules;
}

TEST(Config, IndexerLayersComeFromTheFirstKeyPresent) {
  EXPECT_EQ(Layers(Patched(R"({"index_topk_pattern": "FSSS"})")), "fFFS");
  EXPECT_EQ(Layers(Patched(R"({"indexer_types": null, "index_topk_pattern": "FSFS"})")), "fSFS");
  EXPECT_EQ(Layers(Patched(R"({"indexer_types": null, "index_topk_pattern": ["full", "shared", "shared", "full"]})")),
            "fSSF");
  EXPECT_EQ(Layers(Patched(R"({"indexer_types": null, "mlp_layer_types": null, "num_hidden_layers": 8})")), "fFFSSSFS");
  EXPECT_EQ(Layers(Patched(R"({"indexer_types": null, "index_skip_topk_offset": null, "index_topk_freq": 2})")),
            "fFSF");
  EXPECT_EQ(Layers(Patched(R"({"indexer_types": null, "index_topk_freq": null})")), "fFFF");
}

TEST(Config, SparseLayersComeFromTheListOrTheRule) {
  EXPECT_EQ(Layers(Patched(R"({"mlp_layer_types": ["sparse", "dense", "sparse", "dense"]})")), "FfFs");
  EXPECT_EQ(Layers(Patched(R"({"mlp_layer_types": null, "first_k_dense_replace": 3})")), "fffS");
  EXPECT_EQ(Layers(Patched(R"({"mlp_layer_types": null, "moe_layer_freq": 2})")), "ffFs");
}

TEST(Config, ReadsEachSpellingOfRope) {
  EXPECT_EQ(Patched(R"({"rope_theta": 5})").rope_theta, 8e6);
  EXPECT_EQ(Patched(R"({"rope_theta": 5, "rope_parameters": null})").rope_theta, 5);
  EXPECT_EQ(Patched(R"({"rope_theta": 5, "rope_scaling": {"type": "default"}})").rope_theta, 5);
  EXPECT_EQ(Patched(R"({"rope_theta": 5, "rope_scaling": {"rope_theta": 6}})").rope_theta, 6);

  const ModelConfig absent = Patched(R"({"rope_interleave": null, "indexer_rope_interleave": null})");
  EXPECT_TRUE(absent.rope_interleaved && absent.index_rope_interleaved);
  const ModelConfig split = Patched(R"({"indexer_rope_interleave": false})");
  EXPECT_TRUE(split.rope_interleaved && !split.index_rope_interleaved);
}

TEST(Config, DefaultsFollowTheModelType) {
  const ModelConfig config = Patched(R"({"model_type": "deepseek_v32", "n_routed_experts": 16, "n_group": null,
      "topk_group": null, "rope_interleave": null, "indexer_rope_interleave": null})");
  EXPECT_TRUE(config.rope_interleaved && !config.index_rope_interleaved);
  EXPECT_EQ(config.expert_groups, 8);
  EXPECT_EQ(config.groups_per_token, 4);
  EXPECT_TRUE(Patched(R"({"model_type": "deepseek_v32"})").index_rope_interleaved);
}

// How many times slower than without scaling each pair turns.
std::vector<double> Slowing(const Architecture& config) {
  std::vector<double> slowing = RopeFrequencies(64, config.rope_theta, {});
  const std::vector<double> scaled = RopeFrequencies(64, config.rope_theta, config.rope_scaling);
  for (size_t i = 0; i < slowing.size(); ++i) slowing[i] /= scaled[i];
  return slowing;
}

TEST(Yarn, SlowsDeepSeeksPairsPastTheTenthAndSharpensItsSoftmax) {
  const ModelConfig config = ReadModelConfig("bench/deepseek-v3.2");
  const std::vector<double> slowing = Slowing(config);
  for (int i = 0; i < 32; ++i) {
    EXPECT_NEAR(1 / slowing[i], std::lerp(1, 1 / 40.0, std::clamp((i - 10) / 13.0, 0.0, 1.0)), 1e-12) << i;
  }
  EXPECT_FLOAT_EQ(SoftmaxScale(192, config.rope_scaling), 0.13523378F);
  EXPECT_EQ(SoftmaxScale(256, {}), 0.0625F);
}

// The figures are transformers'.
TEST(Yarn, HonoursItsOtherSettings) {
  const ModelConfig config = Patched(R"({"rope_parameters": {"rope_type": "yarn", "rope_theta": 10000, "factor": 4,
      "original_max_position_embeddings": 8192, "beta_fast": 16, "beta_slow": 2, "truncate": false,
      "attention_factor": 1}})");
  const std::vector<double> slowing = Slowing(config);
  EXPECT_EQ(slowing[15], 1);
  EXPECT_NEAR(slowing[16], 1.079725, 1e-5);
  EXPECT_NEAR(slowing[22], 3.297060, 1e-5);
  EXPECT_DOUBLE_EQ(slowing[23], 4);
  EXPECT_EQ(SoftmaxScale(256, config.rope_scaling), 0.0625F);  // Only mscale_all_dim changes it.
}

TEST(Yarn, IsRefusedWhereItWouldScaleCosAndSin) {
  const auto error = [](const std::string& settings) {
    const std::string yarn = R"("rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, )";
    return ErrorOf([&] { Patched(R"({"rope_parameters": {)" + yarn + settings + "}}"); });
  };
  EXPECT_THAT(error(R"("mscale_all_dim": 1)"), HasSubstr("mscale is missing; YaRN would scale cos and sin by 1.369"));
  EXPECT_THAT(error(R"("mscale": 1)"), HasSubstr("rope_parameters.mscale is 1; YaRN would scale"));
  EXPECT_THAT(error(R"("mscale": 2, "mscale_all_dim": 1)"), HasSubstr("cos and sin by 1.269"));
  EXPECT_THAT(error(R"("mscale": 1, "mscale_all_dim": 1, "attention_factor": 2)"), HasSubstr("attention_factor is 2"));
  EXPECT_EQ(error(R"("mscale": 0.707, "mscale_all_dim": 0.707)"), "no error");
}

TEST(Config, IgnoresKeysThatPlayNoPart) {
  EXPECT_TRUE(Patched(R"({"head_dim": 7, "num_key_value_heads": 1, "layer_types": [], "moe_router_dtype": null})") ==
              ReadModelConfig(kTinyModel));
}

TEST(Config, RefusesByName) {
  const std::map<std::string, std::string> cases{
      {R"({"model_type": "gemma3"})",
       R"(model_type is "gemma3"; it must be one of glm_moe_dsa, glm5_next, deepseek_v32, mimo,)"},
      {R"({"model_type": null})", "model_type is missing"},
      {R"({"hidden_act": "gelu"})", "hidden_act is"},
      {R"({"scoring_func": "softmax"})", "scoring_func is"},
      {R"({"topk_method": "greedy"})", "topk_method is"},
      {R"({"n_group": 8})", "n_group is 8; 8 groups cannot share n_routed_experts = 8 equally, with at least two"},
      {R"({"n_group": 3})", "n_group is 3"},
      {R"({"n_group": 2, "topk_group": 3})", "topk_group is 3; it must be from 1 to 2"},
      {R"({"n_group": 4, "num_experts_per_tok": 3})", "num_experts_per_tok is 3; it must be from 1 to 2"},
      {R"({"attention_bias": true})", "attention_bias is true"},
      {R"({"tie_word_embeddings": true})", "tie_word_embeddings is true"},
      {R"({"rope_parameters": {"rope_type": "yarn"}})", "rope_parameters.factor is missing"},
      {R"({"rope_parameters": {"rope_type": "llama3"}})", R"(rope_parameters.rope_type is "llama3")"},
      {R"({"rope_parameters": {"rope_theta": 1}})", "rope_parameters.rope_theta is 1"},
      {R"({"rope_scaling": {"type": "linear", "rope_theta": 2}})", R"(rope_scaling.type is "linear")"},
      {R"({"rope_parameters": {"rope_theta": null}})", "rope_theta is missing"},
      {R"({"hidden_size": 256.5})", "hidden_size is 256.5; it must be an integer"},
      {R"({"hidden_size": "256"})", R"(hidden_size is "256"; it must be an integer)"},
      {R"({"hidden_size": 0})", "hidden_size is 0"},
      {R"({"vocab_size": 18446744073709551615})", "vocab_size is 18446744073709551615"},
      {R"({"q_lora_rank": null})", "q_lora_rank is missing"},
      {R"({"rms_norm_eps": -1})", "rms_norm_eps is -1"},
      {R"({"num_experts_per_tok": 9})", "num_experts_per_tok is 9; it must be from 1 to 8"},
      {R"({"num_nextn_predict_layers": 3})", "num_nextn_predict_layers is 3"},
      {R"({"num_hidden_layers": 3})", "an entry for each of num_hidden_layers = 3"},
      {R"({"indexer_types": ["full", "full", "full", "none"]})", R"("none" is neither full nor shared)"},
      {R"({"indexer_types": ["shared", "full", "full", "full"]})", "layer 0 is shared"},
  };
  for (const auto& entry : cases) {
    const std::string message = ErrorOf([&] { Patched(entry.first); });
    EXPECT_THAT(message, HasSubstr("config.json: "));
    EXPECT_THAT(message, HasSubstr(entry.second));
  }
}

ModelConfig Dense(const std::string& settings) {
  const TempFolder folder;
  folder.Write("config.json", R"({"vocab_size": 100, "hidden_size": 768, "intermediate_size": 64, "rms_norm_eps": 1e-6,
      "num_hidden_layers": 2, "num_attention_heads": 12, "max_position_embeddings": 1000, )" +
                                  settings + "}");
  return ReadModelConfig(folder.path());
}

TEST(DenseConfig, DefaultsFollowTheModelType) {
  const ModelConfig llama = Dense(R"("model_type": "llama")");
  EXPECT_EQ(llama.gqa, (GqaConfig{.kv_heads = 12, .head_dim = 64, .biased = false}));
  EXPECT_EQ(llama.rope_theta, 10'000);
  EXPECT_FALSE(llama.tied_head);
  EXPECT_EQ(Dense(R"("model_type": "qwen2", "attention_bias": false, "num_key_value_heads": 2)").gqa,
            (GqaConfig{.kv_heads = 2, .head_dim = 64, .biased = true}));
}

TEST(DenseConfig, YarnLengthensTheContext) {
  EXPECT_EQ(Dense(R"("model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4})").max_positions, 4000);
}

TEST(DenseConfig, RefusesByName) {
  const std::map<std::string, std::string> cases{
      {R"("attention_bias": true)", "attention_bias is true"},
      {R"("mlp_bias": true)", "mlp_bias is true"},
      {R"("use_sliding_window": true)", "use_sliding_window is true"},
      {R"("use_mrope": true)", "use_mrope is true"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters.partial_rotary_factor is 0.5"},
      {R"("num_key_value_heads": 5)", "num_key_value_heads is 5; it must divide num_attention_heads = 12"},
      {R"("num_nextn_predict_layers": 1)", "num_nextn_predict_layers is 1"},
      {R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope_scaling.type is "dynamic")"},
      {R"("rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4})",
       "high_freq_factor is 4; it must be above low_freq_factor"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT(ErrorOf([&] { Dense(R"("model_type": "llama", )" + entry.first); }), HasSubstr(entry.second));
  }
}

TEST(Config, NamesTheFileThatItCannotUse) {
  const TempFolder folder;
  const auto error = [&] { return ErrorOf([&] { ReadModelConfig(folder.path()); }); };
  EXPECT_THAT(ErrorOf([&] { ReadModelConfig(folder.path() / "absent"); }), HasSubstr("absent is not a folder"));
  EXPECT_THAT(error(), HasSubstr("config.json"));
  folder.Write("config.json", "{");
  EXPECT_THAT(error(), HasSubstr("config.json is not valid JSON"));
  folder.Write("config.json", "[]");
  EXPECT_THAT(error(), HasSubstr("config.json must hold a JSON object"));
}

TEST(GenerationConfig, GivesOnlyWhatTheCheckpointSays) {
  const GenerationConfig tiny = ReadGenerationConfig(kTinyModel);
  EXPECT_THAT(tiny.eos_tokens, ElementsAre(1000, 1004, 1006));
  EXPECT_EQ(tiny.temperature, 1.0F);
  EXPECT_EQ(tiny.top_p, 0.95F);
  EXPECT_FALSE(tiny.top_k || tiny.min_p || tiny.repetition_penalty || tiny.max_new_tokens);

  const EditedCheckpoint edited(R"({"eos_token_id": 7})");
  edited.Write("generation_config.json", R"({"eos_token_id": [9, 3], "temperature": null, "top_k": -1, "min_p": 0.5,
                                            "repetition_penalty": 2, "max_new_tokens": 11})");
  const GenerationConfig config = ReadGenerationConfig(edited.path());
  EXPECT_THAT(config.eos_tokens, ElementsAre(3, 7, 9));
  EXPECT_FALSE(config.temperature);
  EXPECT_EQ(config.top_k, 0);
  EXPECT_EQ(config.min_p, 0.5F);
  EXPECT_EQ(config.repetition_penalty, 2.0F);
  EXPECT_EQ(config.max_new_tokens, 11);

  fs::remove(edited.path() / "generation_config.json");
  EXPECT_THAT(ReadGenerationConfig(edited.path()).eos_tokens, ElementsAre(7));
}

TEST(GenerationConfig, RefusesValuesThatNoRequestCouldUse) {
  const EditedCheckpoint edited;
  const auto error = [&](std::string_view json) {
    edited.Write("generation_config.json", json);
    return ErrorOf([&] { ReadGenerationConfig(edited.path()); });
  };
  EXPECT_THAT(error(R"({"top_p": 0})"), HasSubstr("generation_config.json: top_p is 0"));
  EXPECT_THAT(error(R"({"temperature": -1})"), HasSubstr("temperature is -1"));
  EXPECT_THAT(error(R"({"eos_token_id": 1024})"), HasSubstr("the vocabulary has 1024 tokens"));
}

struct Totals {
  int tensors = 0;
  size_t bytes = 0;
  std::map<std::string, size_t> elements;  // By type.
};

Totals CountTensors(const Checkpoint& checkpoint, std::vector<Module> modules = {}) {
  for (const Module& module : AllModules(checkpoint.config())) modules.push_back(module);
  Totals totals;
  for (const Module& module : modules) {
    for (const TensorInfo& tensor : checkpoint.Tensors(module)) {
      ++totals.tensors;
      totals.bytes += tensor.Bytes();
      totals.elements[tensor.dtype] += tensor.Elements();
    }
  }
  return totals;
}

// The figures are those published with zai-org/GLM-5.2 and zai-org/GLM-5.2-FP8.
TEST(ShapeFiles, GiveThePublishedTotals) {
  const Checkpoint plain("bench/glm-5.2", LoadFormat::kDummy);
  const Totals bf16 = CountTensors(plain);
  EXPECT_EQ(bf16.tensors, 59'585);
  EXPECT_EQ(ListDraftModules(plain.config()).size(), 791);
  EXPECT_EQ(bf16.elements, (decltype(bf16.elements){{"BF16", 753'329'921'024}, {"F32", 19'456}}));

  const Totals fp8 = CountTensors(Checkpoint("bench/glm-5.2-fp8", LoadFormat::kDummy));
  EXPECT_EQ(fp8.tensors, 118'629);
  EXPECT_EQ(fp8.bytes, 755'617'140'416);
  EXPECT_EQ(fp8.elements,
            (decltype(fp8.elements){{"F8_E4M3", 751'226'191'872}, {"BF16", 2'103'729'152}, {"F32", 45'872'560}}));
}

// As published with deepseek-ai/DeepSeek-V3.2.
TEST(ShapeFiles, GiveDeepSeeksPublishedTotals) {
  const Checkpoint checkpoint("bench/deepseek-v3.2", LoadFormat::kDummy);
  const Totals totals = CountTensors(checkpoint, ListDraftCopies(checkpoint.config()));
  EXPECT_EQ(totals.tensors, 92'425);
  EXPECT_EQ(totals.elements.at("F8_E4M3") + totals.elements.at("BF16") + totals.elements.at("F32"), 685'396'921'376);
  EXPECT_EQ(checkpoint.Tensors(DescribeOuter(checkpoint.config()).final_norm).at(0).dtype, "F32");
}

// As published with nvidia/GLM-5.2-NVFP4, and with a build by QuantTrio's Int4-Int8Mix recipe.
TEST(ShapeFiles, GiveThePublishedTotalsOfFourBitCheckpoints) {
  const Checkpoint nvidia("bench/glm-5.2-nvfp4", LoadFormat::kDummy);
  const Totals nvfp4 = CountTensors(nvidia);
  EXPECT_EQ(nvfp4.tensors, 232'385);
  EXPECT_NEAR(nvfp4.bytes / 1e9, 464.8, 0.05);
  EXPECT_TRUE(nvidia.DeclaresFp8Cache());

  const Totals mix = CountTensors(Checkpoint("bench/glm-5.2-int4-int8mix", LoadFormat::kDummy));
  EXPECT_EQ(mix.tensors, 177'569);
  EXPECT_NEAR(mix.bytes / 0x1p30, 377.4, 0.05);
}

// Worked out from the shapes of XiaomiMiMo/MiMo-7B-Base's modules.
TEST(ShapeFiles, GiveMimosTotals) {
  const Totals totals = CountTensors(Checkpoint("bench/mimo-7b", LoadFormat::kDummy));
  EXPECT_EQ(totals.tensors, 451);
  EXPECT_EQ(totals.elements, (decltype(totals.elements){{"BF16", 7'833'409'536}}));
}

TEST(ShapeFiles, DescribeThePublishedModels) {
  if (!exists(kPublished)) GTEST_SKIP() << kPublished << " is absent";
  for (const char* name :
       {"glm-5.2", "glm-5.2-fp8", "glm-5.2-nvfp4", "glm-5.2-int4-int8mix", "deepseek-v3.2", "mimo-7b"}) {
    const Checkpoint ours(fs::path("bench") / name, LoadFormat::kDummy);
    const Checkpoint published(kPublished / name, LoadFormat::kDummy);
    ASSERT_TRUE(ours.config() == published.config()) << name;
    ASSERT_EQ(ours.DeclaresFp8Cache(), published.DeclaresFp8Cache()) << name;
    for (const Module& module : AllModules(ours.config())) {
      ASSERT_EQ(ours.StoredBytes(module), published.StoredBytes(module)) << module.name;
    }
  }
}

TEST(PublishedConfigs, DescribeGlm51) {
  if (!exists(kPublished)) GTEST_SKIP() << kPublished << " is absent";
  const ModelConfig older = ReadModelConfig(kPublished / "glm-5.1");
  EXPECT_EQ(Layers(older), "fff" + std::string(75, 'F'));
  EXPECT_FALSE(older.drafts_share_selection);
  EXPECT_EQ(older.rope_dim, 64);
  EXPECT_EQ(older.rope_theta, 1e6);
}

}  // namespace
}  // namespace winnow::test
