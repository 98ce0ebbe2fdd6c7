#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/rope.h"

namespace winnow {

enum class AttentionKind : uint8_t {
  kMla,  // Multi-head latent attention, over the keys that an indexer selects.
  kGqa,  // Grouped-query attention, over all keys.
  kKda,  // Kimi Delta Attention, which is recurrent: it keeps a state for each sequence, and no keys.
};

enum class FfnKind : uint8_t { kDense, kMoe };

struct LayerKind {
  AttentionKind attention = AttentionKind::kMla;
  FfnKind ffn = FfnKind::kDense;
  bool indexer = false;  // It selects its own keys.

  // It attends to the selection of the last layer that had an indexer.
  bool ReusesSelection() const { return attention == AttentionKind::kMla && !indexer; }

  bool operator==(const LayerKind&) const = default;
};

// Attention over every earlier token, in which each run of heads / kv_heads query heads shares its keys and values.
struct GqaConfig {
  int kv_heads = 0;
  int head_dim = 0;
  bool biased = false;  // The query, key and value projections are.

  bool operator==(const GqaConfig&) const = default;
};

struct KdaConfig {
  int heads = 0;
  int head_dim = 0;
  int conv_taps = 0;
  float least_log_decay = 0;

  bool operator==(const KdaConfig&) const = default;
};

// Manifold-constrained hyper-connections (mHC), which make several residual streams of one.
struct StreamsConfig {
  int count = 1;
  int sinkhorn_iterations = 0;
  float epsilon = 0;

  bool operator==(const StreamsConfig&) const = default;
};

// The names of the MTP layer's own modules.
struct DraftNames {
  std::string_view prefix;  // If it is empty, the layer is numbered after the last one.
  std::string_view embedding_norm = "enorm";
  std::string_view state_norm = "hnorm";
  std::string_view join = "eh_proj";
  std::string_view final_norm = "shared_head.norm";
  bool has_copies = true;  // Of the embedding and the head.

  bool operator==(const DraftNames&) const = default;
};

// The MTP layer, and how its input is made from a token and a state. The defaults are DeepSeek's and GLM's.
struct DraftRecipe {
  LayerKind kind{.ffn = FfnKind::kMoe, .indexer = true};
  DraftNames names;
  bool state_first = false;           // In the concatenation.
  bool normed_target_state = true;    // The first step's state is taken after model.norm, or else before it.
  bool normed_draft_state = true;     // Later steps' is taken after the MTP layer's final norm, or else before it.
  bool zero_first_embedding = false;  // At position 0.

  bool operator==(const DraftRecipe&) const = default;
};

// The architecture, from config.json. The sizes of a kind of layer that the model lacks are 0.
struct Architecture {
  int vocabulary = 0;
  int hidden = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  std::vector<LayerKind> layers;       // Without the MTP layer.
  int dropped_layers = 0;              // Those after them in the files, which --hf-overrides leaves out.
  bool tied_head = false;              // The head is the embedding.
  StreamsConfig streams;               // The MTP layer has only one.
  std::string_view prefix = "model.";  // Of every tensor's name but the head's.

  int heads = 0;
  GqaConfig gqa;
  KdaConfig kda;
  int q_rank = 0;
  int latent_dim = 0;
  int nope_dim = 0;
  int rope_dim = 0;  // The values of a head that RoPE rotates.
  int value_dim = 0;
  double rope_theta = 0;
  RopeScaling rope_scaling;
  bool rope_interleaved = true;

  int index_heads = 0;
  int index_dim = 0;
  int index_top_k = 0;
  int index_pool = 1;  // So many tokens share one indexer key.
  bool index_rope_interleaved = true;

  float swiglu_limit = std::numeric_limits<float>::infinity();
  int dense_width = 0;
  int expert_width = 0;
  int experts = 0;
  int experts_per_token = 0;
  int expert_groups = 1;
  int groups_per_token = 1;
  int shared_experts = 0;
  bool normalize_routing = true;
  float routing_scale = 1;

  bool declares_draft_layer = false;    // Which does not prove that its tensors exist: see Checkpoint.
  bool drafts_share_selection = false;  // Later draft steps reuse the first one's keys, and write no cache.
  DraftRecipe draft;

  int LayerCount() const { return static_cast<int>(layers.size()); }
  // The MTP layer has the index LayerCount().
  LayerKind Kind(int layer) const { return layer < LayerCount() ? layers[layer] : draft.kind; }
  bool HasStreams(int layer) const { return streams.count > 1 && layer < LayerCount(); }
  // Of a token's residual streams together, as they pass from layer to layer.
  int ResidualWidth() const { return streams.count * hidden; }
  bool IsRecurrent() const { return kda.heads > 0; }
  // Of the selection that a layer takes over from those before it. It is 0 if the layer takes none.
  int ReusedSelectionWidth(int layer) const { return Kind(layer).ReusesSelection() ? index_top_k : 0; }

  bool operator==(const Architecture&) const = default;
};

struct ModelConfig : Architecture {
  bool float_norms = false;  // The official release stores its norms as F32 rather than BF16.
};

// What a request gets unless it says otherwise. A value is absent where the checkpoint does not give it.
struct GenerationConfig {
  std::vector<int32_t> eos_tokens;  // Those of config.json and of generation_config.json, in ascending order.
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> max_new_tokens;
};

class JsonObject;

// These throw Error naming the file and the key, for a model that we cannot run exactly as for a malformed one.
// `overrides` is --hf-overrides: empty, or a JSON object whose keys replace those of config.json. If it asks for fewer
// layers, the lists with an entry for each follow. The keys of a multimodal model's text_config count as its own.
JsonObject ReadConfigJson(const std::filesystem::path& folder, std::string_view overrides = {});
ModelConfig ReadModelConfig(const std::filesystem::path& folder, std::string_view overrides = {});
GenerationConfig ReadGenerationConfig(const std::filesystem::path& folder, std::string_view overrides = {});

// With the sampling defaults of --override-generation-config, a JSON object.
GenerationConfig Overridden(GenerationConfig config, std::string_view overrides);

}  // namespace winnow
