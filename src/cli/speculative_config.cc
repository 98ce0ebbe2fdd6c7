#include "cli/speculative_config.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "server/json.h"

namespace winnow {
namespace {

constexpr auto kKeys = std::to_array<std::string_view>(
    {"method", "num_speculative_tokens", "rejection_sample_method", "draft_tensor_parallel_size", "adaptive", "waves"});

// These choose among vLLM's ways to reach the same distribution.
constexpr auto kIdleKeys =
    std::to_array<std::string_view>({"draft_sample_method", "enforce_eager", "moe_backend", "attention_backend",
                                     "use_local_argmax_reduction", "disable_padded_drafter_batch"});

}  // namespace

void ParseSpeculativeConfig(std::string_view json, EngineOptions& options) {
  const Json config = ParseJsonObject(json, "the value");
  for (const auto& item : config.items()) {
    const std::string& key = item.key();
    if (std::ranges::count(kIdleKeys, key) > 0) {
      LogInfo("{} in --speculative-config has no effect. Drafts run one way here, which never changes the output", key);
    } else if (std::ranges::count(kKeys, key) == 0 && !item.value().is_null()) {
      throw FieldError(key, "the key {} is not supported. The keys are {}", key, fmt::join(kKeys, ", "));
    }
  }
  const Fields fields(config);
  fields.OneOf("method", {"mtp", "deepseek_mtp", "mimo_mtp"});
  fields.OneOf("rejection_sample_method", {"standard"});
  fields.Int("draft_tensor_parallel_size", 1);  // The MTP layer is sliced as the others are, which changes no token.
  options.num_speculative_tokens = fields.Int("num_speculative_tokens", 1).value_or(1);
  options.speculation = {.adaptive = fields.Bool("adaptive").value_or(true),
                         .waves = fields.Bool("waves").value_or(true)};
}

}  // namespace winnow
