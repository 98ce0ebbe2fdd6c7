#include "checkpoint/quantization.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/edited_checkpoint.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;

Quantization Parsed(std::string_view settings) {
  const TempFolder folder;
  folder.Write("config.json", fmt::format(R"({{"quantization_config": {{{}}}}})", settings));
  return ReadQuantization(folder.path());
}

// The bits of a module under model.layers, then its group's width and `z` for zero points.
std::string Selected(const Quantization& quantization, const std::string& module) {
  const Encoding& encoding = quantization.Select("model.layers." + module).encoding;
  if (!encoding.IsQuantized()) return "16";
  return fmt::format("{}/{}{}", BitsPerWeight(encoding.format), encoding.group_cols, encoding.zero_points ? "z" : "");
}

TEST(Quantization, ListsOfSkippedModulesMatchInWholeParts) {
  const Quantization fp8 = Parsed(R"("quant_method": "fp8", "weight_block_size": [128, 64],
      "modules_to_not_convert": ["model.layers.1", "mlp.gate", "model.layers.2.self_attn.o_proj", "indexer."])");
  for (const char* module : {"1.mlp.up_proj", "2.mlp.gate", "2.self_attn.o_proj", "3.self_attn.indexer.wk"}) {
    EXPECT_EQ(Selected(fp8, module), "16") << module;
  }
  EXPECT_EQ(Selected(fp8, "10.mlp.up_proj"), "8/64");
  EXPECT_EQ(Selected(fp8, "2.mlp.gate_proj"), "8/64");

  const Quantization awq =
      Parsed(R"("quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["self_attn"])");
  EXPECT_EQ(Selected(awq, "0.self_attn.o_proj"), "16");
  EXPECT_EQ(Selected(awq, "0.mlp.up_proj"), "4/64z");

  const Quantization w4afp8 = Parsed(R"("quant_method": "w4afp8")");
  EXPECT_EQ(Selected(w4afp8, "3.mlp.experts.7.up_proj"), "4/128");
  EXPECT_EQ(Selected(w4afp8, "3.mlp.shared_experts.up_proj"), "8/128");
}

TEST(Quantization, ModelOptsGlobsMatchWholeNames) {
  const TempFolder folder;
  folder.Write("config.json", "{}");
  std::string many;  // More than one pattern holds.
  for (int i = 0; i < 3000; ++i) many += fmt::format(R"("model.layers.5.mlp.experts.{}.up_proj", )", i);
  folder.Write("hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8",
      "exclude_modules": [)" + many + R"("model.layers.1.*", "*.o_proj", "model.layers.2.mlp", "layers.3*"]}})");
  const Quantization modelopt = ReadQuantization(folder.path());
  EXPECT_TRUE(modelopt.fp8_cache);
  for (const char* module : {"1.mlp.experts.0.up_proj", "4.self_attn.o_proj", "5.mlp.experts.2999.up_proj"}) {
    EXPECT_EQ(Selected(modelopt, module), "16") << module;
  }
  for (const char* module : {"10.mlp.up_proj", "2.mlp.up_proj", "3.mlp.up_proj"}) {
    EXPECT_EQ(Selected(modelopt, module), "4/16") << module;
  }
}

TEST(Quantization, ModelOptMayGiveEachLayerItsOwnAlgorithm) {
  const Quantization mixed = Parsed(R"("quant_method": "modelopt", "quant_algo": "MIXED_PRECISION",
      "ignore": ["model.layers.5*"], "quantized_layers": {
        "model.layers.0.mlp.up_proj": {"quant_algo": "FP8"},
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        "model.layers.2.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
        "model.layers.5.mlp.experts": {"quant_algo": "NVFP4"}})");
  EXPECT_EQ(Selected(mixed, "0.mlp.up_proj"), "8/0");
  EXPECT_EQ(Selected(mixed, "1.mlp.experts.7.up_proj"), "4/16");
  EXPECT_EQ(Selected(mixed, "2.mlp.experts.7.up_proj"), "4/16");
  for (const char* module :
       {"0.mlp.down_proj", "1.mlp.shared_experts.up_proj", "10.mlp.experts.7.up_proj", "5.mlp.experts.7.up_proj"}) {
    EXPECT_EQ(Selected(mixed, module), "16") << module;
  }
  EXPECT_TRUE(mixed.Select("model.layers.1.mlp.experts.7.up_proj").quantized_inputs);
  EXPECT_FALSE(mixed.Select("model.layers.2.mlp.experts.7.up_proj").quantized_inputs);
}

TEST(Quantization, QuarkRanksExclusionsThenGlobsThenItsGlobalConfig) {
  const Quantization quark = Parsed(R"("quant_method": "quark", "exclude": ["model.layers.1.*", "re:.*o_proj"],
      "global_quant_config": {"weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}},
      "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}})");
  EXPECT_EQ(Selected(quark, "0.mlp.up_proj"), "4/32");
  EXPECT_EQ(Selected(quark, "0.self_attn.q_a_proj"), "8/0");
  EXPECT_EQ(Selected(quark, "0.self_attn.o_proj"), "16");
  EXPECT_EQ(Selected(quark, "1.self_attn.q_a_proj"), "16");
}

TEST(Quantization, ActivationsMayBeFp4OnlyWhereTheConfigSaysSo) {
  const auto compressed = [](const std::string& inputs) {
    return R"("quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights":
        {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}, "input_activations": )" +
           inputs + "}}";
  };
  const std::pair<std::string, bool> cases[] = {
      {R"("quant_algo": "NVFP4")", true},
      {R"("quant_algo": "W4A16_NVFP4")", false},
      {compressed(R"({"num_bits": 4, "type": "float", "dynamic": "local"})"), true},
      {compressed(R"({"num_bits": 8, "type": "float", "dynamic": true})"), false},
      {compressed("null"), false},
  };
  for (const auto& [config, declared] : cases) {
    EXPECT_EQ(Parsed(config).DeclaresActivations(WeightFormat::kFp4), declared) << config;
    EXPECT_FALSE(Parsed(config).DeclaresActivations(WeightFormat::kFp8)) << config;
  }
}

TEST(Quantization, ActivationsMayBeFp8OnlyWhereTheConfigSaysThatTheyAreDynamic) {
  const auto compressed = [](const std::string& inputs) {
    return R"("quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights":
        {"num_bits": 8, "type": "float", "strategy": "channel"}, "input_activations": )" +
           inputs + "}}";
  };
  const auto quark = [](const std::string& inputs) {
    return R"("quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme":
        "per_channel"}, "input_tensors": )" +
           inputs + "}";
  };
  const std::pair<std::string, bool> cases[] = {
      {R"("quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128])", true},
      {R"("quant_method": "fp8", "activation_scheme": "static")", false},
      {R"("quant_algo": "FP8_PER_CHANNEL_PER_TOKEN")", true},
      {R"("quant_algo": "FP8_PB_WO")", false},
      {R"("quant_algo": "FP8")", false},
      {compressed(R"({"num_bits": 8, "type": "float", "dynamic": true})"), true},
      {compressed(R"({"num_bits": 8, "type": "float", "dynamic": false})"), false},
      {compressed(R"({"num_bits": 8, "type": "int", "dynamic": true})"), false},
      {compressed("null"), false},
      {quark(R"({"dtype": "fp8_e4m3", "is_dynamic": true})"), true},
      {quark(R"({"dtype": "fp8_e4m3", "is_dynamic": false})"), false},
      {quark("null"), false},
  };
  for (const auto& [config, declared] : cases) {
    EXPECT_EQ(Parsed(config).DeclaresActivations(WeightFormat::kFp8), declared) << config;
  }
}

TEST(Quantization, CompressedTensorsRanksIgnoreThenNamesThenRegexesThenClasses) {
  const Quantization compressed = Parsed(R"("quant_method": "compressed-tensors", "format": "pack-quantized",
      "ignore": ["re:.*layers\\.0\\.", "model.layers.1.mlp.gate", "re:layers"], "sparsity_config": {},
      "config_groups": {
        "a": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel", "group_size": -1}},
        "b": {"targets": ["re:.*mlp"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": false}},
        "c": {"targets": ["model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"], "format": "nvfp4-pack-quantized",
              "weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}}})");
  EXPECT_EQ(Selected(compressed, "0.mlp.up_proj"), "16");
  EXPECT_EQ(Selected(compressed, "1.mlp.up_proj"), "4/16");
  EXPECT_EQ(Selected(compressed, "1.mlp.gate_proj"), "4/32z");
  EXPECT_EQ(Selected(compressed, "1.self_attn.o_proj"), "8/0");
  EXPECT_FALSE(compressed.fp8_cache);
}

TEST(Quantization, GptqAndAutoRoundHaveExceptions) {
  const Quantization gptq = Parsed(R"("quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true, "dynamic":
      {"+:.*self_attn": {"bits": 8}, "-:.*o_proj": {}, ".*down_proj": {"group_size": 32, "sym": false}, "up": {"bits": 8}})");
  EXPECT_EQ(Selected(gptq, "0.self_attn.q_a_proj"), "8/128");
  EXPECT_EQ(Selected(gptq, "0.self_attn.o_proj"), "16");
  EXPECT_EQ(Selected(gptq, "0.mlp.down_proj"), "4/32z");
  EXPECT_EQ(Selected(gptq, "0.mlp.up_proj"), "4/128");

  const Quantization auto_round = Parsed(R"("quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": true,
      "block_name_to_quantize": "model.layers.1,model.layers.2", "extra_config":
      {"self_attn.*": {"bits": 16, "data_type": "fp"}, "model.layers.1.self_attn.o_proj": {"bits": 8}})");
  EXPECT_EQ(Selected(auto_round, "2.mlp.up_proj"), "4/64");
  EXPECT_EQ(Selected(auto_round, "20.mlp.up_proj"), "16");
  EXPECT_EQ(Selected(auto_round, "1.self_attn.q_a_proj"), "16");
  EXPECT_EQ(Selected(auto_round, "1.self_attn.o_proj"), "8/64");
}

TEST(Quantization, RefusesOtherSchemesByKey) {
  const std::string fp8 = R"("quant_method": "fp8", )";
  const std::string compressed = R"("quant_method": "compressed-tensors", )";
  const auto group = [&](const char* weights) {
    return compressed + R"("config_groups": {"g": {"targets": ["Linear"], "weights": )" + weights + "}}";
  };
  const auto quark = [](const std::string& weight) {
    return R"("quant_method": "quark", "global_quant_config": {"weight": )" + weight + "}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {R"("quant_method": "bitsandbytes")", R"(quantization_config.quant_method is "bitsandbytes")"},
      {fp8 + R"("fmt": "e5m2")", "fmt is"},
      {fp8 + R"("scale_fmt": "ue4m3")", "scale_fmt is"},
      {fp8 + R"("activation_scheme": "none")", "activation_scheme is"},
      {fp8 + R"("weight_block_size": [128])", "weight_block_size is [128]; it must give a block's two sides"},
      {R"("quant_algo": "MIXED_PRECISION")", "quantized_layers is missing"},
      {R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "MXFP8"}})", "a.b.quant_algo is"},
      {quark(R"({"dtype": "int4"})"), "weight.dtype is"},
      {quark(R"({"dtype": "fp4", "qscheme": "per_group", "scale_format": "e4m3"})"), "scale_format is"},
      {quark("[{}, {}]"), "only MXFP4 and FP8"},
      {R"("quant_method": "modelopt", "quant_algo": "W4A16_AWQ")", "quant_algo is"},
      {R"("quant_method": "gptq", "bits": 3, "group_size": 128)", "bits is 3"},
      {R"("quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin")",
       "checkpoint_format is"},
      {R"("quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv")", "version is"},
      {R"("quant_method": "awq", "bits": 8, "group_size": 128)", "AWQ packs only 4 bits"},
      {R"("quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp")", "data_type is"},
      {R"("quant_method": "auto-round", "backend": "auto_round:exllamav2")", "backend is"},
      {R"("quant_method": "auto-round", "rotation_config": {"block_size": 32})", "rotation_config is"},
      {compressed + R"("transform_config": {"config_groups": {}})", "transform_config is"},
      {compressed + R"("sparsity_config": {"format": "sparse-24-bitmask"})", "sparsity_config is"},
      {compressed + R"("ignore": ["re:(layers"])", "bad pattern '(layers'"},
      {group(R"({"num_bits": 2})"), "g.weights.num_bits is 2"},
      {group(R"({"num_bits": 4, "type": "float", "group_size": 64})"), "NVFP4 in groups of 16"},
      {group(R"({"num_bits": 8, "type": "float", "symmetric": false})"), "symmetric is false"},
  };
  for (const auto& entry : cases) EXPECT_THAT(ErrorOf([&] { Parsed(entry.first); }), HasSubstr(entry.second));
}

TEST(Quantization, ARefusalAlsoNamesAQuantisedTensor) {
  const EditedCheckpoint edited(R"({"quantization_config": {"quant_method": "hqq"}})");
  EXPECT_THAT(ErrorOf([&] { Checkpoint{edited.path()}; }),
              testing::ContainsRegex("tensor model.layers.0.mlp.down_proj.weight .*config.json: .*quant_method is"));
}

TEST(CacheScales, AreIgnoredUnderAnyToolsNames) {
  EditedCheckpoint edited;
  const auto add = [&](const std::string& name, const std::vector<float>& values) {
    OwnedTensor& tensor = edited.tensors()["model.layers." + name] = {"", {std::ssize(values)}, ""};
    tensor.Assign(values, "BF16");
  };
  add("0.self_attn.k_scale", {0.5, 2, 1});
  add("0.self_attn.q_scale", {9});
  add("1.self_attn.k_proj.k_scale", {3});
  add("1.self_attn.v_proj.v_scale", {4});
  add("3.self_attn.v_proj.output_scale", {5});
  add("4.self_attn.kv_scale", {6});
  edited.WriteTensors();
  EXPECT_NO_THROW(Checkpoint(edited.path()).RequireDraftLayer());

  add("2.mlp.k_scale", {1});
  edited.WriteTensors();
  EXPECT_THAT(ErrorOf([&] { Checkpoint{edited.path()}; }), HasSubstr("model.layers.2.mlp.k_scale is no part"));
}

TEST(CacheScales, CompressedTensorsMayDeclareAnFp8Cache) {
  const std::string scheme = R"("quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": )";
  EXPECT_TRUE(Parsed(scheme + R"("float"})").fp8_cache);
  EXPECT_FALSE(Parsed(scheme + R"("int"})").fp8_cache);
}

}  // namespace
}  // namespace winnow::test
