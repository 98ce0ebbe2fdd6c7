#include "checkpoint/config.h"

#include <algorithm>
#include <limits>
#include <set>

#include "base/error.h"
#include "checkpoint/json_object.h"

namespace winnow {
namespace {

using Strings = std::vector<std::string>;

// Far above any real model, and low enough that a matrix's side fits an int. What a device can run is checked later.
constexpr int kMaxWidth = 1 << 22;
constexpr int kMaxHeadDim = 4096;
constexpr int kMaxCount = 4096;
constexpr int kMaxPositions = 1 << 30;

double Positive(const JsonObject& json, const std::string& key, std::optional<double> fallback = std::nullopt) {
  const double value = fallback ? json.Find<double>(key).value_or(*fallback) : json.Get<double>(key);
  if (value <= 0 || value > std::numeric_limits<float>::max())
    throw json.Refusal(key, "it must be positive and finite");
  return value;
}

// What goes without saying in the configs of one model_type.
struct Family {
  std::string_view model_type;
  bool index_rope_interleaved;
  int expert_groups;
  int groups_per_token;
  bool float_norms;
};

constexpr Family kFamilies[] = {
    {.model_type = "glm_moe_dsa",
     .index_rope_interleaved = true,
     .expert_groups = 1,
     .groups_per_token = 1,
     .float_norms = false},
    {.model_type = "deepseek_v32",
     .index_rope_interleaved = false,
     .expert_groups = 8,
     .groups_per_token = 4,
     .float_norms = true},
};

const Family& ReadFamily(const JsonObject& json) {
  const auto type = json.Get<std::string>("model_type");
  for (const Family& family : kFamilies) {
    if (family.model_type == type) return family;
  }
  throw json.Refusal("model_type", "only glm_moe_dsa and deepseek_v32 are supported");
}

void RefuseOtherArchitectures(const JsonObject& json) {
  Expect<std::string>(json, "hidden_act", "silu");
  Expect<std::string>(json, "scoring_func", "sigmoid");
  Expect<std::string>(json, "topk_method", "noaux_tc");
  Expect(json, "attention_bias", false);
  Expect(json, "mlp_bias", false);
  Expect(json, "tie_word_embeddings", false);
}

// As in transformers, rope_scaling replaces rope_parameters, and a theta inside either beats the outer one.
std::optional<JsonObject> FindRope(const JsonObject& json) {
  const auto scaling = json.Find<JsonObject>("rope_scaling");
  return scaling ? scaling : json.Find<JsonObject>("rope_parameters");
}

double ReadRopeTheta(const JsonObject& json) {
  const auto rope = FindRope(json);
  const JsonObject& holder = rope && rope->Find<double>("rope_theta") ? *rope : json;
  const double theta = Positive(holder, "rope_theta");
  if (theta <= 1) throw holder.Refusal("rope_theta", "it must be above 1");
  return theta;
}

// YaRN may also scale the cosines and sines. DeepSeek's settings leave them alone, and so do the kernels.
void RefuseScaledRotations(const JsonObject& rope, const Yarn& yarn) {
  const double mscale = rope.Find<double>("mscale").value_or(0);
  const bool has_both = mscale != 0 && yarn.mscale_all_dim != 0;
  const auto given = rope.Find<double>("attention_factor");
  const double scale =
      given.value_or(has_both ? yarn.Magnitude(mscale) / yarn.Magnitude(yarn.mscale_all_dim) : yarn.Magnitude(1));
  if (scale == 1) return;
  throw rope.Refusal(given ? "attention_factor" : "mscale",
                     fmt::format("YaRN would scale cos and sin by {:.4g}, and only 1 is supported: an attention_factor "
                                 "of 1, or mscale equal to mscale_all_dim",
                                 scale));
}

std::optional<Yarn> ReadYarn(const JsonObject& json) {
  const auto rope = FindRope(json);
  if (!rope) return std::nullopt;
  const std::string key = rope->Find<std::string>("rope_type") ? "rope_type" : "type";
  const std::string type = rope->Find<std::string>(key).value_or("default");
  if (type == "default") return std::nullopt;
  if (type != "yarn") throw rope->Refusal(key, "only default and yarn are supported");

  const Yarn defaults;
  const Yarn yarn{.factor = Positive(*rope, "factor"),
                  .original_positions = rope->Int("original_max_position_embeddings", 1, kMaxPositions),
                  .beta_fast = Positive(*rope, "beta_fast", defaults.beta_fast),
                  .beta_slow = Positive(*rope, "beta_slow", defaults.beta_slow),
                  .truncate = rope->Find<bool>("truncate").value_or(defaults.truncate),
                  .mscale_all_dim = rope->Find<double>("mscale_all_dim").value_or(defaults.mscale_all_dim)};
  RefuseScaledRotations(*rope, yarn);
  return yarn;
}

// For each layer, whether its word is `yes` rather than `no`.
std::vector<bool> PerLayer(const JsonObject& json, const std::string& key, const Strings& words, int layers,
                           std::string_view yes, std::string_view no) {
  if (std::ssize(words) != layers) {
    throw json.Refusal(key, fmt::format("it must have an entry for each of num_hidden_layers = {}", layers));
  }
  std::vector<bool> result;
  for (const std::string& word : words) {
    if (word != yes && word != no) throw json.Refusal(key, fmt::format("\"{}\" is neither {} nor {}", word, yes, no));
    result.push_back(word == yes);
  }
  return result;
}

std::vector<bool> ReadIndexerLayers(const JsonObject& json, int layers) {
  const std::string pattern_key = "index_topk_pattern";
  if (const auto types = json.Find<Strings>("indexer_types")) {
    return PerLayer(json, "indexer_types", *types, layers, "full", "shared");
  }
  if (json.IsList(pattern_key)) {
    return PerLayer(json, pattern_key, json.Get<Strings>(pattern_key), layers, "full", "shared");
  }
  if (const auto pattern = json.Find<std::string>(pattern_key)) {
    Strings letters;
    for (const char letter : *pattern) letters.emplace_back(1, letter);
    return PerLayer(json, pattern_key, letters, layers, "F", "S");
  }
  const int frequency = json.Int("index_topk_freq", 1, kMaxCount, 1);
  const int offset = json.Int("index_skip_topk_offset", 0, kMaxCount, 2);
  std::vector<bool> full(layers);
  for (int layer = 0; layer < layers; ++layer) full[layer] = std::max(layer - offset + 1, 0) % frequency == 0;
  return full;
}

std::vector<bool> ReadSparseLayers(const JsonObject& json, int layers) {
  if (const auto types = json.Find<Strings>("mlp_layer_types")) {
    return PerLayer(json, "mlp_layer_types", *types, layers, "sparse", "dense");
  }
  const int first = json.Int("first_k_dense_replace", 0, kMaxCount);
  const int frequency = json.Int("moe_layer_freq", 1, kMaxCount, 1);
  std::vector<bool> sparse(layers);
  for (int layer = first; layer < layers; ++layer) sparse[layer] = layer % frequency == 0;
  return sparse;
}

std::vector<LayerKind> ReadLayers(const JsonObject& json) {
  const int count = json.Int("num_hidden_layers", 1, kMaxCount);
  const std::vector<bool> indexer = ReadIndexerLayers(json, count);
  const std::vector<bool> sparse = ReadSparseLayers(json, count);
  std::vector<LayerKind> layers(count);
  for (int layer = 0; layer < count; ++layer) layers[layer] = {.indexer = indexer[layer], .sparse = sparse[layer]};
  return layers;
}

int ReadExpertGroups(const JsonObject& json, const Family& family, int experts) {
  const int groups = json.Int("n_group", 1, kMaxCount, family.expert_groups);
  if (groups > 1 && (experts % groups != 0 || experts / groups < 2)) {
    throw json.Refusal(
        "n_group",
        fmt::format("{} groups cannot share n_routed_experts = {} equally, with at least two each", groups, experts));
  }
  return groups;
}

Architecture ReadArchitecture(const JsonObject& json, const Family& family) {
  RefuseOtherArchitectures(json);
  const int experts = json.Int("n_routed_experts", 1, kMaxCount);
  const int groups = ReadExpertGroups(json, family, experts);
  const int groups_per_token = json.Int("topk_group", 1, groups, family.groups_per_token);
  return {
      .vocabulary = json.Int("vocab_size", 1, kMaxWidth),
      .hidden = json.Int("hidden_size", 1, kMaxWidth),
      .max_positions = json.Int("max_position_embeddings", 1, kMaxPositions),
      .norm_epsilon = static_cast<float>(Positive(json, "rms_norm_eps")),
      .layers = ReadLayers(json),

      .heads = json.Int("num_attention_heads", 1, kMaxCount),
      .q_rank = json.Int("q_lora_rank", 1, kMaxWidth),
      .latent_dim = json.Int("kv_lora_rank", 1, kMaxHeadDim),
      .nope_dim = json.Int("qk_nope_head_dim", 1, kMaxHeadDim),
      .rope_dim = json.Int("qk_rope_head_dim", 1, kMaxHeadDim),  // Never head_dim, whose meaning varies by release.
      .value_dim = json.Int("v_head_dim", 1, kMaxHeadDim),
      .rope_theta = ReadRopeTheta(json),
      .yarn = ReadYarn(json),
      .rope_interleaved = json.Find<bool>("rope_interleave").value_or(true),

      .index_heads = json.Int("index_n_heads", 1, kMaxCount),
      .index_dim = json.Int("index_head_dim", 1, kMaxHeadDim),
      .index_top_k = json.Int("index_topk", 1, kMaxWidth),
      .index_rope_interleaved = json.Find<bool>("indexer_rope_interleave").value_or(family.index_rope_interleaved),

      .dense_width = json.Int("intermediate_size", 1, kMaxWidth),
      .expert_width = json.Int("moe_intermediate_size", 1, kMaxWidth),
      .experts = experts,
      .experts_per_token = json.Int("num_experts_per_tok", 1, experts / groups * groups_per_token),
      .expert_groups = groups,
      .groups_per_token = groups_per_token,
      .shared_experts = json.Int("n_shared_experts", 0, 256),
      .normalize_routing = json.Get<bool>("norm_topk_prob"),
      .routing_scale = static_cast<float>(Positive(json, "routed_scaling_factor")),

      .declares_draft_layer = json.Int("num_nextn_predict_layers", 0, 1, 0) == 1,
      .drafts_share_selection = json.Find<bool>("index_share_for_mtp_iteration").value_or(false),
  };
}

void AddEosTokens(const JsonObject& json, int vocabulary, std::set<int32_t>& tokens) {
  const std::string key = "eos_token_id";
  std::vector<int64_t> ids;
  if (json.IsList(key)) {
    ids = json.Get<std::vector<int64_t>>(key);
  } else if (const auto id = json.Find<int64_t>(key)) {
    ids.push_back(*id);
  }
  for (const int64_t id : ids) {
    if (id < 0 || id >= vocabulary) throw json.Refusal(key, fmt::format("the vocabulary has {} tokens", vocabulary));
    tokens.insert(static_cast<int32_t>(id));
  }
}

std::optional<float> FindInRange(const JsonObject& json, const std::string& key, float min, float max,
                                 std::string_view rule) {
  const auto value = json.Find<double>(key);
  if (!value) return std::nullopt;
  if (*value < min || *value > max) throw json.Refusal(key, rule);
  return static_cast<float>(*value);
}

JsonObject ReadConfigJson(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!is_directory(folder, ignored))
    throw Error("{} is not a folder; a model is a local folder with a config.json", folder.string());
  return JsonObject::Read(folder / "config.json");
}

}  // namespace

ModelConfig ReadModelConfig(const std::filesystem::path& folder) {
  const JsonObject json = ReadConfigJson(folder);
  const Family& family = ReadFamily(json);
  ModelConfig config{ReadArchitecture(json, family), family.float_norms};
  if (!config.layers[0].indexer) {
    throw Error("{}: layer 0 is shared, but no layer before it has an indexer", (folder / "config.json").string());
  }
  return config;
}

GenerationConfig ReadGenerationConfig(const std::filesystem::path& folder) {
  constexpr float kLeast = std::numeric_limits<float>::min();
  constexpr float kMost = std::numeric_limits<float>::max();
  constexpr int kMostTokens = std::numeric_limits<int>::max();

  const std::filesystem::path path = folder / "generation_config.json";
  const JsonObject json = exists(path) ? JsonObject::Read(path) : JsonObject::Parse("{}", path.string());

  std::set<int32_t> eos;
  if (exists(folder / "config.json")) {  // A folder given to --generation-config may hold only the defaults.
    const JsonObject model = ReadConfigJson(folder);
    for (const JsonObject& source : {model, json}) AddEosTokens(source, model.Int("vocab_size", 1, kMaxWidth), eos);
  }
  GenerationConfig config{
      .eos_tokens = {eos.begin(), eos.end()},
      .temperature = FindInRange(json, "temperature", 0, kMost, "it must be 0 or more"),
      .top_p = FindInRange(json, "top_p", kLeast, 1, "it must be above 0 and at most 1"),
      .min_p = FindInRange(json, "min_p", 0, 1, "it must be from 0 to 1"),
      .repetition_penalty = FindInRange(json, "repetition_penalty", kLeast, kMost, "it must be above 0"),
  };
  if (json.Find<int64_t>("top_k")) config.top_k = std::max(json.Int("top_k", -1, kMostTokens), 0);  // -1 is off too.
  if (json.Find<int64_t>("max_new_tokens")) config.max_new_tokens = json.Int("max_new_tokens", 1, kMostTokens);
  return config;
}

}  // namespace winnow
