#include "cli/flags/speculative_config.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "engine/capacity.h"

namespace winnow {
namespace {

constexpr const char* kRatesKey = "synthetic_acceptance_rates";
constexpr const char* kLengthKey = "synthetic_acceptance_length";
constexpr const char* kLookupMinKey = "prompt_lookup_min";
constexpr const char* kLookupMaxKey = "prompt_lookup_max";
constexpr int kDefaultNgram = 5;

constexpr auto kKeys = std::to_array<std::string_view>(
    {"method", "model", "revision", "num_speculative_tokens", "rejection_sample_method", "draft_tensor_parallel_size",
     "adaptive", "waves", kRatesKey, kLengthKey, kLookupMinKey, kLookupMaxKey});

// These choose among vLLM's ways to reach the same distribution.
constexpr auto kIdleKeys =
    std::to_array<std::string_view>({"draft_sample_method", "enforce_eager", "moe_backend", "attention_backend",
                                     "use_local_argmax_reduction", "disable_padded_drafter_batch"});

std::vector<double> ReadRates(const Json& list, int drafts) {
  const auto wrong = [&] {
    return WrongValue(kRatesKey, fmt::format("{} numbers from 1 down to 0, one for each draft", drafts), list);
  };
  if (!list.is_array() || std::ssize(list) != drafts) throw wrong();
  std::vector<double> rates;
  for (const Json& rate : list) {
    if (!rate.is_number() || rate < 0 || rate > (rates.empty() ? 1 : rates.back())) throw wrong();
    rates.push_back(rate);
  }
  return rates;
}

// A mean of 3.37 tokens a round is 1, 1 and 0.37.
std::vector<double> RatesOfLength(const Json& length, int drafts) {
  if (!length.is_number() || length < 1 || length > drafts + 1.0) {
    throw WrongValue(kLengthKey, fmt::format("a number from 1 to {}", drafts + 1), length);
  }
  std::vector<double> rates(drafts);
  for (int i = 0; i < drafts; ++i) rates[i] = std::clamp(length.get<double>() - 1 - i, 0.0, 1.0);
  return rates;
}

std::vector<double> ReadSyntheticRates(const JsonObject& fields, int drafts) {
  const bool synthetic = fields.OneOf("rejection_sample_method", {"standard", "synthetic"}) == "synthetic";
  const Json* rates = fields.Find(kRatesKey);
  const Json* length = fields.Find(kLengthKey);
  if ((rates != nullptr ? 1 : 0) + (length != nullptr ? 1 : 0) != (synthetic ? 1 : 0)) {
    throw FieldError("rejection_sample_method",
                     "rejection_sample_method synthetic takes one of {} and {}, and standard neither", kRatesKey,
                     kLengthKey);
  }
  if (!synthetic) return {};
  return rates != nullptr ? ReadRates(*rates, drafts) : RatesOfLength(*length, drafts);
}

// vLLM also takes the method's name in place of a model's.
DraftMethod ReadDraftMethod(const JsonObject& fields, std::optional<std::string>& model) {
  const bool names_method = model == "ngram" || model == "[ngram]";
  if (names_method) model.reset();
  if (fields.Find("method") == nullptr) return names_method ? DraftMethod::kNgram : DraftMethod::kMtp;
  const std::string method = fields.RequireOneOf("method", {"mtp", "deepseek_mtp", "mimo_mtp", "ngram", "ngram_gpu"});
  const bool is_ngram = method.starts_with("ngram");
  if (is_ngram ? model.has_value() : names_method)
    throw FieldError("model", "model does not go with the method {}", method);
  return is_ngram ? DraftMethod::kNgram : DraftMethod::kMtp;
}

// Each end defaults to the other.
NgramRange ReadNgramRange(const JsonObject& fields, DraftMethod method) {
  const std::optional<int> min = fields.FindInt(kLookupMinKey, 1, NgramRange::kLongest);
  const std::optional<int> max = fields.FindInt(kLookupMaxKey, min.value_or(1), NgramRange::kLongest);
  const int either = min.value_or(max.value_or(method == DraftMethod::kNgram ? kDefaultNgram : 0));
  return {either, max.value_or(either)};
}

}  // namespace

void ParseSpeculativeConfig(std::string_view json, ModelSource& source, EngineOptions& options) {
  const Json config = ParseJsonObject(json, "the value");
  for (const auto& item : config.items()) {
    const std::string& key = item.key();
    if (std::ranges::count(kIdleKeys, key) > 0) {
      LogInfo("{} in --speculative-config has no effect. Drafts run one way here, which never changes the output", key);
    } else if (std::ranges::count(kKeys, key) == 0 && !item.value().is_null()) {
      throw FieldError(key, "the key {} is not supported. The keys are {}", key, fmt::join(kKeys, ", "));
    }
  }
  const JsonObject fields(config);
  source.draft_model = fields.Find<std::string>("model");
  const DraftMethod method = ReadDraftMethod(fields, source.draft_model);
  source.draft_revision = fields.Find<std::string>("revision");
  if (source.draft_revision && !source.draft_model) throw FieldError("revision", "revision needs the key model");
  // The MTP layer is sliced as the others are, which changes no token.
  fields.FindInt("draft_tensor_parallel_size", 1);
  options.num_speculative_tokens = fields.FindInt("num_speculative_tokens", 1, Capacity::kMaxSize).value_or(1);
  options.speculation = {.method = method,
                         .lookup = ReadNgramRange(fields, method),
                         .adaptive = fields.Find<bool>("adaptive").value_or(true),
                         .waves = fields.Find<bool>("waves").value_or(true),
                         .synthetic_rates = ReadSyntheticRates(fields, options.num_speculative_tokens)};
}

}  // namespace winnow
