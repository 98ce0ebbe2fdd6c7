#include "checkpoint/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>

#include "base/error.h"
#include "base/json.h"

namespace winnow {
namespace {

using Strings = std::vector<std::string>;

// Far above any real model, and low enough that a matrix's side fits an int. What a device can run is checked later.
constexpr int kMaxWidth = 1 << 22;
constexpr int kMaxHeadDim = 4096;
constexpr int kMaxCount = 4096;
constexpr int kMaxStreams = 64;
constexpr int kMaxPositions = 1 << 30;

double Positive(const JsonObject& json, const std::string& key, std::optional<double> fallback = std::nullopt) {
  const double value = fallback ? json.Find<double>(key).value_or(*fallback) : json.Get<double>(key);
  if (value <= 0 || value > std::numeric_limits<float>::max())
    throw json.Refusal(key, "it must be positive and finite");
  return value;
}

int CountLayers(const JsonObject& json) { return json.GetInt("num_hidden_layers", 1, kMaxCount); }

// What goes without saying in the configs of one model_type.
struct Family {
  std::string_view model_type;
  bool float_norms = false;
  std::optional<DraftRecipe> draft;  // If it may have an MTP layer.

  bool dense = false;
  bool biased = false;
  bool hybrid = false;  // Recurrent layers among sparse ones, beside a vision tower.

  bool index_rope_interleaved = true;
  int expert_groups = 1;
  int groups_per_token = 1;
};

// As in vLLM, whose code for it is Xiaomi's.
constexpr DraftRecipe kMimoDraft{.kind = {.attention = AttentionKind::kGqa},
                                 .names = {.prefix = "model.mtp_layers.0.",
                                           .embedding_norm = "token_layernorm",
                                           .state_norm = "hidden_layernorm",
                                           .join = "input_proj",
                                           .final_norm = "final_layernorm",
                                           .has_copies = false},
                                 .state_first = true,
                                 .normed_target_state = false,
                                 .normed_draft_state = true,
                                 .zero_first_embedding = true};

constexpr Family kFamilies[] = {
    {.model_type = "glm_moe_dsa", .draft = DraftRecipe{}},
    {.model_type = "glm5_next",
     .draft = DraftRecipe{.names = {.has_copies = false}, .zero_first_embedding = true},
     .hybrid = true},
    {.model_type = "deepseek_v32",
     .float_norms = true,
     .draft = DraftRecipe{},
     .index_rope_interleaved = false,
     .expert_groups = 8,
     .groups_per_token = 4},
    {.model_type = "mimo", .draft = kMimoDraft, .dense = true, .biased = true},
    {.model_type = "qwen2", .dense = true, .biased = true},
    {.model_type = "llama", .dense = true},
};

const Family& ReadFamily(const JsonObject& json) {
  const auto type = json.Get<std::string>("model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == type) return family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  throw json.Refusal("model_type", "it must be one of " + known);
}

// As in transformers, rope_scaling replaces rope_parameters, and a theta inside either beats the outer one.
std::optional<JsonObject> FindRope(const JsonObject& json) {
  const auto scaling = json.Find<JsonObject>("rope_scaling");
  return scaling ? scaling : json.Find<JsonObject>("rope_parameters");
}

double ReadRopeTheta(const JsonObject& json, std::optional<double> fallback = std::nullopt) {
  const auto rope = FindRope(json);
  const JsonObject& holder = rope && rope->Find<double>("rope_theta") ? *rope : json;
  const double theta = Positive(holder, "rope_theta", fallback);
  if (theta <= 1) throw holder.Refusal("rope_theta", "it must be above 1");
  return theta;
}

Yarn ReadYarn(const JsonObject& rope, int original_positions) {
  const Yarn defaults;
  Yarn yarn{.factor = Positive(rope, "factor"),
            .original_positions = original_positions,
            .beta_fast = Positive(rope, "beta_fast", defaults.beta_fast),
            .beta_slow = Positive(rope, "beta_slow", defaults.beta_slow),
            .truncate = rope.Find<bool>("truncate").value_or(defaults.truncate),
            .mscale_all_dim = rope.Find<double>("mscale_all_dim").value_or(defaults.mscale_all_dim)};
  const double mscale = rope.Find<double>("mscale").value_or(0);
  const bool has_both = mscale != 0 && yarn.mscale_all_dim != 0;
  yarn.rotation_scale =
      Positive(rope, "attention_factor",
               has_both ? yarn.Magnitude(mscale) / yarn.Magnitude(yarn.mscale_all_dim) : yarn.Magnitude(1));
  return yarn;
}

// DeepSeek's settings leave the cosines and sines alone, and so does latent attention.
void RefuseScaledRotations(const JsonObject& rope, const Yarn& yarn) {
  if (yarn.rotation_scale == 1) return;
  throw rope.Refusal(rope.Find<double>("attention_factor") ? "attention_factor" : "mscale",
                     fmt::format("YaRN would scale cos and sin by {:.4g}, and only 1 is supported: an attention_factor "
                                 "of 1, or mscale equal to mscale_all_dim",
                                 yarn.rotation_scale));
}

Llama3Scaling ReadLlama3(const JsonObject& rope, int original_positions) {
  const Llama3Scaling llama{.factor = Positive(rope, "factor"),
                            .original_positions = original_positions,
                            .low_turns = Positive(rope, "low_freq_factor"),
                            .high_turns = Positive(rope, "high_freq_factor")};
  if (llama.high_turns <= llama.low_turns) throw rope.Refusal("high_freq_factor", "it must be above low_freq_factor");
  return llama;
}

RopeScaling ReadRopeScaling(const JsonObject& json, const Family& family, int positions) {
  const auto rope = FindRope(json);
  if (!rope) return {};
  if (family.dense) Expect(*rope, "partial_rotary_factor", 1.0);
  const std::string key = rope->Find<std::string>("rope_type") ? "rope_type" : "type";
  const std::string type = rope->Find<std::string>(key).value_or("default");
  if (type == "default") return {};

  const int original_positions = rope->GetInt("original_max_position_embeddings", 1, kMaxPositions, positions);
  if (!family.dense && type != "yarn") throw rope->Refusal(key, "only default and yarn are supported");
  if (type == "linear") return LinearScaling{Positive(*rope, "factor")};
  if (type == "llama3") return ReadLlama3(*rope, original_positions);
  if (type != "yarn") throw rope->Refusal(key, "only default, linear, llama3 and yarn are supported");
  const Yarn yarn = ReadYarn(*rope, original_positions);
  if (!family.dense) RefuseScaledRotations(*rope, yarn);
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
  const int frequency = json.GetInt("index_topk_freq", 1, kMaxCount, 1);
  const int offset = json.GetInt("index_skip_topk_offset", 0, kMaxCount, 2);
  std::vector<bool> full(layers);
  for (int layer = 0; layer < layers; ++layer) full[layer] = std::max(layer - offset + 1, 0) % frequency == 0;
  return full;
}

std::vector<bool> ReadSparseLayers(const JsonObject& json, int layers) {
  if (const auto types = json.Find<Strings>("mlp_layer_types")) {
    return PerLayer(json, "mlp_layer_types", *types, layers, "sparse", "dense");
  }
  const int first = json.GetInt("first_k_dense_replace", 0, kMaxCount);
  const int frequency = json.GetInt("moe_layer_freq", 1, kMaxCount, 1);
  std::vector<bool> sparse(layers);
  for (int layer = first; layer < layers; ++layer) sparse[layer] = layer % frequency == 0;
  return sparse;
}

std::vector<LayerKind> ReadLayers(const JsonObject& json) {
  const int count = CountLayers(json);
  const std::vector<bool> indexer = ReadIndexerLayers(json, count);
  const std::vector<bool> sparse = ReadSparseLayers(json, count);
  std::vector<LayerKind> layers(count);
  for (int layer = 0; layer < count; ++layer) {
    layers[layer] = {.ffn = sparse[layer] ? FfnKind::kMoe : FfnKind::kDense, .indexer = indexer[layer]};
  }
  return layers;
}

int ReadExpertGroups(const JsonObject& json, const Family& family, int experts) {
  const int groups = json.GetInt("n_group", 1, kMaxCount, family.expert_groups);
  if (groups > 1 && (experts % groups != 0 || experts / groups < 2)) {
    throw json.Refusal(
        "n_group",
        fmt::format("{} groups cannot share n_routed_experts = {} equally, with at least two each", groups, experts));
  }
  return groups;
}

void ReadSparseDecoder(const JsonObject& json, const Family& family, Architecture& config) {
  Expect<std::string>(json, "scoring_func", "sigmoid");
  Expect<std::string>(json, "topk_method", "noaux_tc");
  Expect(json, "tie_word_embeddings", false);
  config.layers = ReadLayers(json);

  config.q_rank = json.GetInt("q_lora_rank", 1, kMaxWidth);
  config.latent_dim = json.GetInt("kv_lora_rank", 1, kMaxHeadDim);
  config.nope_dim = json.GetInt("qk_nope_head_dim", 1, kMaxHeadDim);
  config.value_dim = json.GetInt("v_head_dim", 1, kMaxHeadDim);
  // Never head_dim, whose meaning varies by release.
  config.rope_dim = json.GetInt("qk_rope_head_dim", family.hybrid ? 0 : 1, family.hybrid ? 0 : kMaxHeadDim);
  if (config.rope_dim > 0) config.rope_theta = ReadRopeTheta(json);
  config.rope_interleaved = json.Find<bool>("rope_interleave").value_or(true);

  config.index_heads = json.GetInt("index_n_heads", 1, kMaxCount);
  config.index_dim = json.GetInt("index_head_dim", 1, kMaxHeadDim);
  config.index_top_k = json.GetInt("index_topk", 1, kMaxWidth);
  config.index_rope_interleaved = json.Find<bool>("indexer_rope_interleave").value_or(family.index_rope_interleaved);
  config.drafts_share_selection = json.Find<bool>("index_share_for_mtp_iteration").value_or(false);

  config.expert_width = json.GetInt("moe_intermediate_size", 1, kMaxWidth);
  config.experts = json.GetInt("n_routed_experts", 1, kMaxCount);
  config.expert_groups = ReadExpertGroups(json, family, config.experts);
  config.groups_per_token = json.GetInt("topk_group", 1, config.expert_groups, family.groups_per_token);
  config.experts_per_token =
      json.GetInt("num_experts_per_tok", 1, config.experts / config.expert_groups * config.groups_per_token);
  config.shared_experts = json.GetInt("n_shared_experts", 0, 256);
  config.normalize_routing = json.Get<bool>("norm_topk_prob");
  config.routing_scale = static_cast<float>(Positive(json, "routed_scaling_factor"));
}

KdaConfig ReadKda(const JsonObject& json) {
  const auto bound = json.Get<float>("gate_lower_bound");
  if (bound >= 0) throw json.Refusal("gate_lower_bound", "it must be negative");
  return {.heads = json.GetInt("num_heads", 1, kMaxCount),
          .head_dim = json.GetInt("head_dim", 1, kMaxHeadDim),
          .conv_taps = json.GetInt("short_conv_kernel_size", 1, kMaxCount),
          .least_log_decay = bound};
}

// What GLM-5.3-Flash adds to a sparse decoder.
void ReadHybridDecoder(const JsonObject& json, Architecture& config) {
  for (const char* key : {"mhc", "index_kpool_compress", "index_kpool_always_select_tail"}) Expect(json, key, true);
  config.prefix = "model.language_model.";
  config.streams = {.count = json.GetInt("hc_mult", 2, kMaxStreams),
                    .sinkhorn_iterations = json.GetInt("hc_sinkhorn_iters", 1, kMaxCount),
                    .epsilon = static_cast<float>(Positive(json, "hc_eps"))};
  config.swiglu_limit = static_cast<float>(Positive(json, "swiglu_limit"));
  config.index_pool = json.GetInt("index_kpool", 2, kMaxCount);
  if (config.index_top_k % config.index_pool != 0) {
    throw json.Refusal("index_topk", fmt::format("it must be a multiple of index_kpool = {}", config.index_pool));
  }
  config.kda = ReadKda(json.Get<JsonObject>("linear_attn_config"));
  const std::vector<bool> recurrent = PerLayer(json, "layer_types", json.Get<Strings>("layer_types"),
                                               config.LayerCount(), "linear_attention", "deepseek_sparse_attention");
  for (int layer = 0; LayerKind & kind : config.layers) {
    if (recurrent[layer++]) kind = {.attention = AttentionKind::kKda, .ffn = kind.ffn};
    if (kind.ReusesSelection()) throw json.Refusal("indexer_types", "every sparse layer must have its own indexer");
  }
}

void ReadDenseDecoder(const JsonObject& json, const Family& family, Architecture& config) {
  Expect(json, "use_sliding_window", false);
  Expect(json, "use_mrope", false);
  Expect(json, "partial_rotary_factor", 1.0);
  config.layers.assign(CountLayers(json), {.attention = AttentionKind::kGqa});

  const int kv_heads = json.GetInt("num_key_value_heads", 1, config.heads, config.heads);
  if (config.heads % kv_heads != 0) {
    throw json.Refusal("num_key_value_heads", fmt::format("it must divide num_attention_heads = {}", config.heads));
  }
  const int head_dim = json.GetInt("head_dim", 1, kMaxHeadDim, config.hidden / config.heads);
  config.gqa = {.kv_heads = kv_heads, .head_dim = head_dim, .biased = family.biased};
  config.rope_dim = config.value_dim = head_dim;
  config.rope_theta = ReadRopeTheta(json, 10'000);
  config.rope_interleaved = false;

  // Qwen's users add YaRN to a config, and leave its max_position_embeddings as it was.
  if (const auto* yarn = std::get_if<Yarn>(&config.rope_scaling)) {
    const double stretched = std::min<double>(yarn->factor * yarn->original_positions, kMaxPositions);
    config.max_positions = std::max(config.max_positions, static_cast<int>(stretched));
  }
}

Architecture ReadArchitecture(const JsonObject& json, const Family& family) {
  Expect<std::string>(json, "hidden_act", "silu");
  Expect(json, "mlp_bias", false);
  // It would give o_proj a bias too. Qwen2 and MiMo do not read it.
  if (!family.biased) Expect(json, "attention_bias", false);

  const int positions = json.GetInt("max_position_embeddings", 1, kMaxPositions);
  Architecture config{
      .vocabulary = json.GetInt("vocab_size", 1, kMaxWidth),
      .hidden = json.GetInt("hidden_size", 1, kMaxWidth),
      .max_positions = positions,
      .norm_epsilon = static_cast<float>(Positive(json, "rms_norm_eps")),
      .tied_head = json.Find<bool>("tie_word_embeddings").value_or(false),
      .heads = json.GetInt("num_attention_heads", 1, kMaxCount),
      .rope_scaling = ReadRopeScaling(json, family, positions),
      .dense_width = json.GetInt("intermediate_size", 1, kMaxWidth),
      .declares_draft_layer = json.GetInt("num_nextn_predict_layers", 0, family.draft ? 1 : 0, 0) == 1,
      .draft = family.draft.value_or(kMimoDraft),  // Those without one are its relatives.
  };
  (family.dense ? ReadDenseDecoder : ReadSparseDecoder)(json, family, config);
  if (family.hybrid) ReadHybridDecoder(json, config);
  return config;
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

void ReadSamplingDefaults(const JsonObject& json, GenerationConfig& config) {
  constexpr float kLeast = std::numeric_limits<float>::min();
  constexpr float kMost = std::numeric_limits<float>::max();
  constexpr int kMostTokens = std::numeric_limits<int>::max();
  const auto read = [&](const char* key, float min, float max, std::string_view rule, std::optional<float>& setting) {
    const auto value = json.Find<double>(key);
    if (value && (*value < min || *value > max)) throw json.Refusal(key, rule);
    if (value) setting = static_cast<float>(*value);
  };
  read("temperature", 0, kMost, "it must be 0 or more", config.temperature);
  read("top_p", kLeast, 1, "it must be above 0 and at most 1", config.top_p);
  read("min_p", 0, 1, "it must be from 0 to 1", config.min_p);
  read("repetition_penalty", kLeast, kMost, "it must be above 0", config.repetition_penalty);
  if (json.Find<int64_t>("top_k")) config.top_k = std::max(json.GetInt("top_k", -1, kMostTokens), 0);  // -1 is off too.
  if (json.Find<int64_t>("max_new_tokens")) config.max_new_tokens = json.GetInt("max_new_tokens", 1, kMostTokens);
}

}  // namespace

JsonObject ReadConfigJson(const std::filesystem::path& folder, std::string_view overrides) {
  std::error_code ignored;
  if (!is_directory(folder, ignored))
    throw Error("{} is not a folder; a model is a local folder with a config.json", folder.string());
  JsonObject json = JsonObject::Read(folder / "config.json").Flattened("text_config");
  if (overrides.empty()) return json;
  const JsonObject changes = JsonObject::Parse(overrides, "--hf-overrides").Flattened("text_config");
  const int layers = changes.GetInt("num_hidden_layers", 1, kMaxCount, kMaxCount);
  for (const char* key : {"indexer_types", "index_topk_pattern", "mlp_layer_types", "layer_types"}) {
    json = json.Shortened(key, layers);
  }
  return json.Overridden(changes);
}

ModelConfig ReadModelConfig(const std::filesystem::path& folder, std::string_view overrides) {
  const JsonObject json = ReadConfigJson(folder, overrides);
  const Family& family = ReadFamily(json);
  ModelConfig config{ReadArchitecture(json, family), family.float_norms};
  if (!overrides.empty())
    config.dropped_layers = std::max(CountLayers(ReadConfigJson(folder)) - config.LayerCount(), 0);
  if (config.layers[0].ReusesSelection()) {
    throw Error("{}: layer 0 is shared, but no layer before it has an indexer", (folder / "config.json").string());
  }
  return config;
}

GenerationConfig ReadGenerationConfig(const std::filesystem::path& folder, std::string_view overrides) {
  const std::filesystem::path path = folder / "generation_config.json";
  const JsonObject json = exists(path) ? JsonObject::Read(path) : JsonObject::Parse("{}", path.string());

  std::set<int32_t> eos;
  if (exists(folder / "config.json")) {  // A folder given to --generation-config may hold only the defaults.
    const JsonObject model = ReadConfigJson(folder, overrides);
    for (const JsonObject& source : {model, json}) AddEosTokens(source, model.GetInt("vocab_size", 1, kMaxWidth), eos);
  }
  GenerationConfig config{.eos_tokens = {eos.begin(), eos.end()}};
  ReadSamplingDefaults(json, config);
  return config;
}

GenerationConfig Overridden(GenerationConfig config, std::string_view overrides) {
  const Strings known = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens"};
  const JsonObject json = JsonObject::Parse(overrides, "--override-generation-config");
  for (const std::string& key : json.Keys()) {
    if (std::ranges::count(known, key) == 0)
      throw json.Refusal(key, fmt::format("the keys are {}", fmt::join(known, ", ")));
  }
  ReadSamplingDefaults(json, config);
  return config;
}

}  // namespace winnow
