#include "checkpoint/cache_scales.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "checkpoint/modules.h"

namespace winnow {
namespace {

struct Spelling {
  std::string_view suffix;
  bool key = false;
  bool value = false;
};

// Tools hang them on self_attn or on one of its children. The last two are for FP8 products, which attention has none
// of.
constexpr Spelling kSpellings[] = {
    {.suffix = ".k_scale", .key = true},
    {.suffix = ".v_scale", .value = true},
    {.suffix = ".kv_scale", .key = true, .value = true},
    {.suffix = ".k_proj.output_scale", .key = true},
    {.suffix = ".v_proj.output_scale", .value = true},
    {.suffix = ".q_scale"},
    {.suffix = ".prob_scale"},
};

std::optional<int> AttentionLayer(std::string_view name, const Architecture& config) {
  constexpr std::string_view kLayers = "model.layers.";
  if (name.find(".self_attn.") == name.npos || name.find(".indexer.") != name.npos) return std::nullopt;
  if (name.starts_with(DraftPrefix(config))) return config.LayerCount();
  int layer = -1;
  if (name.starts_with(kLayers)) std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), layer);
  return layer >= 0 && layer < config.LayerCount() ? std::optional(layer) : std::nullopt;
}

}  // namespace

bool ReadCacheScale(const Tensor& tensor, const Architecture& config, std::map<int, CacheScales>& scales) {
  const auto* const spelling =
      std::ranges::find_if(kSpellings, [&](const Spelling& each) { return tensor.name.ends_with(each.suffix); });
  if (spelling == std::end(kSpellings)) return false;
  const std::optional<int> layer = AttentionLayer(tensor.name, config);
  if (!layer) return false;
  if (!spelling->key && !spelling->value) return true;

  const std::vector<float> values = tensor.WidensToFloat() ? tensor.ToFloats() : std::vector<float>{};
  if (values.empty() || !std::ranges::all_of(values, [](float value) { return value > 0 && std::isnormal(value); })) {
    throw Error("tensor {} is a scale for the cache, so it must be a positive float", tensor.name);
  }
  const float scale = std::ranges::max(values);  // Where each head has its own, the largest clips none.
  if (spelling->key) scales[*layer].key = scale;
  if (spelling->value) scales[*layer].value = scale;
  return true;
}

}  // namespace winnow
