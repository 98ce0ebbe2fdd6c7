#include "checkpoint/quantization.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <ranges>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/config.h"

namespace winnow {
namespace {

using Strings = std::vector<std::string>;

constexpr int kMaxGroup = 1 << 22;
constexpr std::string_view kRegex = "re:";

// FP8 beside a `weight_scale`, which has one entry for so many rows and columns.
constexpr Scheme ScaledFp8(int group_rows, int group_cols, bool input_scale) {
  return {.packing = Packing::kCompressedFp8,
          .encoding = {.format = WeightFormat::kFp8, .group_rows = group_rows, .group_cols = group_cols},
          .input_scale = input_scale};
}

// A key's value, which must be one of `choices`. It is required unless there is a fallback.
std::string Choice(const JsonObject& json, const std::string& key, std::initializer_list<std::string_view> choices,
                   const char* fallback = nullptr) {
  std::string value = fallback ? json.Find<std::string>(key).value_or(fallback) : json.Get<std::string>(key);
  if (std::ranges::find(choices, value) == choices.end()) {
    throw json.Refusal(key, fmt::format("winnow supports only {}", fmt::join(choices, ", ")));
  }
  return value;
}

Strings List(const JsonObject& json, const std::string& key) { return json.Find<Strings>(key).value_or(Strings{}); }

WeightFormat IntegerFormat(const JsonObject& json, const std::string& key, std::optional<int64_t> fallback = {}) {
  const int64_t bits = fallback ? json.Find<int64_t>(key).value_or(*fallback) : json.Get<int64_t>(key);
  if (bits != 4 && bits != 8) throw json.Refusal(key, "only integers of 4 and 8 bits are supported");
  return bits == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8;
}

// -1 means a scale for each channel.
int GroupSize(const JsonObject& json, const std::string& key, std::optional<int> fallback = {}) {
  return std::max(json.GetInt(key, -1, kMaxGroup, fallback), Scheme::kWhole);
}

void ReadBlock(const JsonObject& json, const std::string& key, Encoding& encoding) {
  const auto block = json.Find<std::vector<int64_t>>(key).value_or(std::vector<int64_t>{});
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > kMaxGroup) {
    throw json.Refusal(key, "it must give a block's two sides");
  }
  encoding.group_rows = static_cast<int>(block[0]);
  encoding.group_cols = static_cast<int>(block[1]);
}

// Adds a rule, which yields to those before it.
ModuleSet& AddRule(Quantization& quantization, const Scheme& scheme) {
  return quantization.rules.emplace_back(Quantization::Rule{.scheme = scheme}).modules;
}

// Configs may name every module, so those with equal schemes share a rule.
ModuleSet& RuleFor(Quantization& quantization, const Scheme& scheme) {
  const auto rule = std::ranges::find(quantization.rules, scheme, &Quantization::Rule::scheme);
  return rule == quantization.rules.end() ? AddRule(quantization, scheme) : rule->modules;
}

void AddSkippedModules(const JsonObject& json, Quantization& quantization) {
  ModuleSet& skipped = AddRule(quantization, {});
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const std::string& parts : List(json, key)) {
      skipped.AddParts(parts);
      // GLM-5.3-Flash's list has the names that its modules would have without the vision tower.
      if (parts.starts_with("model.")) skipped.AddParts("model.language_" + parts);
    }
  }
}

bool DeclaresFp8Cache(const JsonObject& json) {
  if (json.Is<JsonObject>("kv_cache_scheme")) {
    const auto scheme = json.Get<JsonObject>("kv_cache_scheme");
    return scheme.Find<std::string>("type") == "float" && scheme.Find<int64_t>("num_bits") == 8;
  }
  return json.Find<std::string>("kv_cache_scheme") == "FP8" || json.Find<std::string>("kv_cache_quant_algo") == "FP8";
}

Quantization ReadFp8(const JsonObject& json) {
  Choice(json, "fmt", {"e4m3"}, "e4m3");
  const bool static_inputs = Choice(json, "activation_scheme", {"dynamic", "static"}, "dynamic") == "static";
  // This makes the activations' scales powers of two, as ours always are. The weights' are used as they are stored.
  Choice(json, "scale_fmt", {"ue8m0"}, "ue8m0");
  const bool has_blocks = json.IsList("weight_block_size");
  Quantization result{.otherwise =
                          has_blocks ? kOfficialFp8 : ScaledFp8(Scheme::kWhole, Scheme::kWhole, static_inputs)};
  if (has_blocks) ReadBlock(json, "weight_block_size", result.otherwise.encoding);
  result.otherwise.quantized_inputs = !static_inputs;
  AddSkippedModules(json, result);
  return result;
}

Quantization ReadW4Afp8(const JsonObject& json) {
  Quantization result{.otherwise = kOfficialFp8};
  if (json.IsList("weight_block_size")) ReadBlock(json, "weight_block_size", result.otherwise.encoding);
  AddSkippedModules(json, result);
  const Encoding experts{
      .format = WeightFormat::kInt4, .scale_type = ScaleType::kBf16, .group_cols = GroupSize(json, "group_size", 128)};
  AddRule(result, {.packing = Packing::kW4Afp8, .encoding = experts}).AddParts("mlp.experts");
  return result;
}

// ModelOpt's `quant_algo`, for a whole model or for an entry of `quantized_layers`.
Scheme ReadModelOptAlgorithm(const JsonObject& json) {
  const std::string algorithm =
      Choice(json, "quant_algo", {"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"});
  if (algorithm == "FP8") return ScaledFp8(Scheme::kWhole, Scheme::kWhole, /*input_scale=*/true);
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") {
    Scheme scheme = ScaledFp8(1, Scheme::kWhole, /*input_scale=*/false);
    scheme.quantized_inputs = true;
    return scheme;
  }
  if (algorithm == "FP8_PB_WO") return ScaledFp8(128, 128, /*input_scale=*/false);
  json.GetInt("group_size", kNvfp4.group_cols, kNvfp4.group_cols, kNvfp4.group_cols);
  const bool w4a4 = algorithm == "NVFP4";
  return {.packing = Packing::kModelOptFp4, .encoding = kNvfp4, .input_scale = w4a4, .quantized_inputs = w4a4};
}

Quantization ReadModelOpt(const JsonObject& outer) {
  const JsonObject json = outer.Find<JsonObject>("quantization").value_or(outer);
  Quantization result{.fp8_cache = DeclaresFp8Cache(json)};
  for (const char* key : {"ignore", "exclude_modules"}) AddRule(result, {}).AddGlobs(List(json, key));
  if (json.Find<std::string>("quant_algo") != "MIXED_PRECISION") {
    result.otherwise = ReadModelOptAlgorithm(json);
    return result;
  }
  const auto layers = json.Get<JsonObject>("quantized_layers");
  for (const std::string& name : layers.Keys()) {  // A module, or the parent of a layer's experts.
    RuleFor(result, ReadModelOptAlgorithm(layers.Get<JsonObject>(name))).AddParts(name);
  }
  return result;
}

// One entry of compressed-tensors' `config_groups`. The tensors show how it is packed, whatever `format` says.
Scheme ReadCompressedGroup(const JsonObject& group, const JsonObject& config) {
  const auto weights = group.Find<JsonObject>("weights");
  if (!weights) return {};
  const std::string format = Choice(group.Is<std::string>("format") ? group : config, "format",
                                    {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                                     "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"},
                                    "mixed-precision");
  const auto inputs = group.Find<JsonObject>("input_activations");
  Scheme scheme{.encoding = {.scale_type = ScaleType::kBf16},
                .input_scale = inputs && !(inputs->Is<bool>("dynamic") && inputs->Get<bool>("dynamic"))};
  Encoding& encoding = scheme.encoding;
  const auto has_float_inputs = [&](int bits) {
    return inputs && inputs->Find<std::string>("type") == "float" && inputs->Find<int64_t>("num_bits") == bits;
  };

  const int group_size = GroupSize(*weights, "group_size", Scheme::kWhole);
  const char* const implied = group_size > 0 ? "group" : weights->Is<int64_t>("group_size") ? "channel" : "tensor";
  const std::string strategy =
      Choice(*weights, "strategy", {"tensor", "channel", "group", "tensor_group", "block"}, implied);
  encoding.group_rows = strategy == "tensor" ? Scheme::kWhole : 1;
  encoding.group_cols = strategy.ends_with("group") ? weights->GetInt("group_size", 1, kMaxGroup) : Scheme::kWhole;
  if (strategy == "block") ReadBlock(*weights, "block_structure", encoding);
  encoding.zero_points = !weights->Find<bool>("symmetric").value_or(true);
  if (weights->Is<std::string>("actorder")) {
    const std::string order = Choice(*weights, "actorder", {"group", "dynamic", "weight", "static"});
    encoding.scattered = order == "group" || order == "dynamic";
  } else {
    encoding.scattered = weights->Find<bool>("actorder").value_or(false);
  }

  if (Choice(*weights, "type", {"int", "float"}, "int") == "int") {
    encoding.format = IntegerFormat(*weights, "num_bits");
    const bool packed = format != "int-quantized" && format != "naive-quantized";
    scheme.packing = packed ? Packing::kCompressedInt : Packing::kCompressedSignedInt8;
    if (!packed) weights->GetInt("num_bits", 8, 8);
  } else if (weights->Get<int64_t>("num_bits") == 8) {
    scheme.packing = Packing::kCompressedFp8;
    encoding.format = WeightFormat::kFp8;
    scheme.quantized_inputs = has_float_inputs(8) && !scheme.input_scale;
  } else if (weights->Get<int64_t>("num_bits") == 4 && group_size == kNvfp4.group_cols) {
    scheme.packing = Packing::kCompressedFp4;
    encoding = kNvfp4;
    scheme.quantized_inputs = has_float_inputs(4);
  } else if (weights->Get<int64_t>("num_bits") == 4 && group_size == kMxfp4.group_cols) {
    scheme.packing = Packing::kCompressedMxfp4;
    encoding = kMxfp4;
  } else {
    throw weights->Refusal("num_bits",
                           "the only floats supported are FP8, NVFP4 in groups of 16 and MXFP4 in groups of 32");
  }
  if (encoding.zero_points && (scheme.packing != Packing::kCompressedInt || encoding.group_rows != 1)) {
    throw weights->Refusal("symmetric", "only pack-quantized integers, by group or channel, may be asymmetric");
  }
  return scheme;
}

Quantization ReadCompressedTensors(const JsonObject& json) {
  Quantization result{.fp8_cache = DeclaresFp8Cache(json)};
  ModuleSet& ignored = AddRule(result, {});
  for (const std::string& entry : List(json, "ignore")) {
    entry.starts_with(kRegex) ? ignored.AddRegexAtStart(entry.substr(kRegex.size())) : ignored.AddName(entry);
  }
  const auto groups = json.Find<JsonObject>("config_groups");
  if (!groups) return result;

  // Names outrank regexes, which the library tries in alphabetical order, and those outrank the class.
  std::map<std::string, Scheme> regexes;
  for (const std::string& key : groups->Keys()) {
    const auto group = groups->Get<JsonObject>(key);
    const Scheme scheme = ReadCompressedGroup(group, json);
    ModuleSet& named = AddRule(result, scheme);
    for (const std::string& target : group.Get<Strings>("targets")) {
      if (target == "Linear") {
        result.otherwise = scheme;
      } else if (target.starts_with(kRegex)) {
        regexes[target.substr(kRegex.size())] = scheme;
      } else {
        named.AddName(target);
      }
    }
  }
  for (const auto& [regex, scheme] : regexes) AddRule(result, scheme).AddRegexAtStart(regex);
  return result;
}

// One of Quark's configs for a layer.
Scheme ReadQuarkLayer(const JsonObject& layer) {
  if (layer.IsList("weight")) throw layer.Refusal("weight", "of Quark's formats, only MXFP4 and FP8 are supported");
  const auto weight = layer.Find<JsonObject>("weight");
  if (!weight) return {};
  const bool input_scale = layer.Is<JsonObject>("input_tensors") &&
                           !layer.Get<JsonObject>("input_tensors").Find<bool>("is_dynamic").value_or(true);
  if (Choice(*weight, "dtype", {"fp4", "fp8_e4m3"}) == "fp4") {
    Choice(*weight, "qscheme", {"per_group"});
    Choice(*weight, "scale_format", {"e8m0"});
    weight->GetInt("group_size", kMxfp4.group_cols, kMxfp4.group_cols);
    return {.packing = Packing::kQuarkMxfp4, .encoding = kMxfp4, .input_scale = input_scale};
  }
  const std::string groups = Choice(*weight, "qscheme", {"per_tensor", "per_channel", "per_block"});
  Scheme scheme = ScaledFp8(groups == "per_tensor" ? Scheme::kWhole : 1, Scheme::kWhole, input_scale);
  if (groups == "per_block") ReadBlock(*weight, "block_size", scheme.encoding);
  scheme.quantized_inputs = layer.Is<JsonObject>("input_tensors") && !input_scale &&
                            layer.Get<JsonObject>("input_tensors").Find<std::string>("dtype") == "fp8_e4m3";
  return scheme;
}

Quantization ReadQuark(const JsonObject& json) {
  if (const auto settings = json.Find<JsonObject>("export")) {
    Choice(*settings, "weight_format", {"real_quantized"}, "real_quantized");
  }
  const auto cache = json.Find<JsonObject>("kv_cache_quant_config");
  Quantization result{.otherwise = ReadQuarkLayer(json.Get<JsonObject>("global_quant_config")),
                      .fp8_cache = cache && !cache->Keys().empty()};
  Strings globs;
  ModuleSet& excluded = AddRule(result, {});
  for (const std::string& entry : List(json, "exclude")) {
    entry.starts_with(kRegex) ? excluded.AddRegexAtStart(entry.substr(kRegex.size())) : globs.push_back(entry);
  }
  excluded.AddGlobs(globs);
  const auto layers = json.Find<JsonObject>("layer_quant_config");
  for (const std::string& glob : layers ? layers->Keys() : Strings{}) {
    RuleFor(result, ReadQuarkLayer(layers->Get<JsonObject>(glob))).AddGlobs({glob});
  }
  return result;
}

// The keys that GPTQ and AutoRound give for the whole model, and again for the modules that differ.
Scheme Overridden(Scheme scheme, const JsonObject& json) {
  if (json.Find<int64_t>("bits").value_or(0) >= 16) return {};
  Choice(json, "data_type", {"int", "int_sym", "int_asym"}, "int");
  Encoding& encoding = scheme.encoding;
  encoding.format = IntegerFormat(json, "bits", BitsPerWeight(encoding.format));
  if (scheme.packing == Packing::kAwq && encoding.format != WeightFormat::kInt4) {
    throw json.Refusal("bits", "AWQ packs only 4 bits");
  }
  encoding.group_cols = GroupSize(json, "group_size", encoding.group_cols);
  encoding.zero_points = !json.Find<bool>("sym").value_or(!encoding.zero_points);
  encoding.scattered = json.Find<bool>("desc_act").value_or(encoding.scattered);
  return scheme;
}

Scheme ReadGptqFamily(const JsonObject& json, Packing packing, bool zero_points_less_one) {
  const Encoding defaults{.format = IntegerFormat(json, "bits"),
                          .scale_type = ScaleType::kF16,
                          .group_cols = GroupSize(json, "group_size")};
  return Overridden({.packing = packing, .encoding = defaults, .zero_points_less_one = zero_points_less_one}, json);
}

Quantization ReadGptq(const JsonObject& json) {
  const char* const key = json.Is<std::string>("checkpoint_format") ? "checkpoint_format" : "format";
  const bool classic = Choice(json, key, {"gptq", "gptq_v2"}, "gptq") == "gptq";
  Quantization result{.otherwise = ReadGptqFamily(json, Packing::kGptq, classic)};
  const auto dynamic = json.Find<JsonObject>("dynamic");
  if (!dynamic) return result;

  const Strings patterns = dynamic->Keys();
  for (const std::string& pattern : patterns) {
    if (pattern.starts_with("-:")) AddRule(result, {}).AddRegexAtStart(pattern.substr(2));
  }
  for (const std::string& pattern : patterns) {
    if (pattern.starts_with("-:")) continue;
    AddRule(result, Overridden(result.otherwise, dynamic->Get<JsonObject>(pattern)))
        .AddRegexAtStart(pattern.substr(pattern.starts_with("+:") ? 2 : 0));
  }
  return result;
}

// The names in `extra_config` outrank its regexes.
void AddAutoRoundExceptions(const JsonObject& extra, const Scheme& usual, Quantization& quantization) {
  const auto is_regex = [](const std::string& key) { return key.find_first_of("*+?^$()[]{}|\\") != key.npos; };
  const Strings keys = extra.Keys();
  for (const std::string& name : keys | std::views::filter(std::not_fn(is_regex))) {
    RuleFor(quantization, Overridden(usual, extra.Get<JsonObject>(name))).AddParts(name);
  }
  for (const std::string& regex : keys | std::views::filter(is_regex)) {
    AddRule(quantization, Overridden(usual, extra.Get<JsonObject>(regex))).AddRegexAnywhere(regex);
  }
}

Quantization ReadAutoRound(const JsonObject& json) {
  const bool is_early = !json.Is<std::string>("packing_format") && json.Is<std::string>("backend");
  const std::string format = Choice(json, is_early ? "backend" : "packing_format",
                                    {"auto_round", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptqmodel",
                                     "auto_round:auto_awq", "auto_round:awq"},
                                    "auto_round:auto_gptq");
  const Scheme usual =
      ReadGptqFamily(json, format.ends_with("awq") ? Packing::kAwq : Packing::kGptq, format.ends_with("gptq"));
  Quantization result;
  if (const auto extra = json.Find<JsonObject>("extra_config")) AddAutoRoundExceptions(*extra, usual, result);

  const std::string key = "block_name_to_quantize";
  const Strings entries = json.Is<std::string>(key) ? Strings{json.Get<std::string>(key)} : List(json, key);
  if (entries.empty()) result.otherwise = usual;
  ModuleSet& blocks = AddRule(result, usual);
  for (const std::string& entry : entries) {
    for (const auto block : std::views::split(entry, ',')) blocks.AddParts({block.begin(), block.end()});
  }
  return result;
}

Quantization ReadAwq(const JsonObject& json) {
  Choice(json, "version", {"gemm", "GEMM"}, "gemm");
  Quantization result{.otherwise = ReadGptqFamily(json, Packing::kAwq, /*zero_points_less_one=*/false)};
  result.otherwise.encoding.zero_points = json.Find<bool>("zero_point").value_or(true);
  AddSkippedModules(json, result);
  return result;
}

}  // namespace

const Scheme& Quantization::Select(std::string_view module) const {
  const auto rule = std::ranges::find_if(rules, [&](const Rule& each) { return each.modules.Contains(module); });
  return rule == rules.end() ? otherwise : rule->scheme;
}

const Scheme* Quantization::FindScheme(Packing packing) const {
  if (otherwise.packing == packing) return &otherwise;
  const auto rule = std::ranges::find_if(rules, [&](const Rule& each) { return each.scheme.packing == packing; });
  return rule == rules.end() ? nullptr : &rule->scheme;
}

bool Quantization::QuantizesAnything() const {
  return otherwise.packing != Packing::kPlain ||
         std::ranges::any_of(rules, [](const Rule& rule) { return rule.scheme.packing != Packing::kPlain; });
}

bool Quantization::DeclaresActivations(WeightFormat format) const {
  const auto declares = [&](const Scheme& each) { return each.quantized_inputs && each.encoding.format == format; };
  return declares(otherwise) || std::ranges::any_of(rules, declares, &Rule::scheme);
}

Quantization ReadQuantization(const std::filesystem::path& folder, std::string_view overrides) {
  const auto json = ReadConfigJson(folder, overrides).Find<JsonObject>("quantization_config");
  if (!json) {
    const std::filesystem::path modelopt = folder / "hf_quant_config.json";
    return exists(modelopt) ? ReadModelOpt(JsonObject::Read(modelopt)) : Quantization{};
  }
  for (const char* key : {"transform_config", "sparsity_config", "rotation_config", "spinquant_config"}) {
    if (const auto extra = json->Find<JsonObject>(key); extra && !extra->Keys().empty()) {
      throw json->Refusal(key, "rotated and sparse weights are not supported");
    }
  }
  const std::string method = Choice(*json, "quant_method",
                                    {"fp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors", "quark",
                                     "gptq", "auto-round", "awq", "w4afp8"},
                                    json->Is<std::string>("quant_algo") ? "modelopt" : nullptr);
  if (method == "fp8") return ReadFp8(*json);
  if (method == "compressed-tensors") return ReadCompressedTensors(*json);
  if (method == "quark") return ReadQuark(*json);
  if (method == "gptq") return ReadGptq(*json);
  if (method == "auto-round") return ReadAutoRound(*json);
  if (method == "awq") return ReadAwq(*json);
  if (method == "w4afp8") return ReadW4Afp8(*json);
  return ReadModelOpt(*json);
}

}  // namespace winnow
