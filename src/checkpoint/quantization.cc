#include "checkpoint/quantization.h"

#include <algorithm>
#include <vector>

namespace winnow {
namespace {

constexpr int kMaxBlockSide = 1 << 22;

Quantization ReadBlockFp8(const JsonObject& json) {
  if (json.Get<std::string>("quant_method") != "fp8") throw json.Refusal("quant_method", "only fp8 is supported");
  Expect<std::string>(json, "fmt", "e4m3");
  Expect<std::string>(json, "activation_scheme", "dynamic");
  // This rounds the scales of FP8 activations, and ours are BF16. The weights' scales are used as they are stored.
  Expect<std::string>(json, "scale_fmt", "ue8m0");

  const auto block = json.Find<std::vector<int64_t>>("weight_block_size").value_or(std::vector<int64_t>{});
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > kMaxBlockSide) {
    throw json.Refusal("weight_block_size", "only block FP8 is supported, which gives a block's two sides here");
  }
  Quantization result{.block_rows = static_cast<int>(block[0]), .block_cols = static_cast<int>(block[1])};
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    if (const auto names = json.Find<std::vector<std::string>>(key))
      result.skipped.insert(names->begin(), names->end());
  }
  return result;
}

}  // namespace

bool Quantization::Skips(std::string_view module) const {
  for (size_t dot = module.find('.'); dot != std::string_view::npos; dot = module.find('.', dot + 1)) {
    if (skipped.contains(module.substr(0, dot)) || skipped.contains(module.substr(dot + 1))) return true;
  }
  return skipped.contains(module);
}

std::optional<Quantization> ReadQuantization(const std::filesystem::path& folder, const JsonObject& config) {
  if (const auto json = config.Find<JsonObject>("quantization_config")) return ReadBlockFp8(*json);
  if (const auto modelopt = folder / "hf_quant_config.json"; exists(modelopt)) {
    throw Error("{} describes a ModelOpt checkpoint; only BF16 and block FP8 are supported", modelopt.string());
  }
  return std::nullopt;
}

}  // namespace winnow
