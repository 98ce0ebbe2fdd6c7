#include "server/generation/generation_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <iterator>
#include <map>
#include <utility>

#include "server/request_fields.h"

namespace winnow {
namespace {

constexpr int kMaxChoicesPerPrompt = 1024;
// Every choice tries all the stop rules, on threads that all requests share.
constexpr size_t kMaxStrings = 128;
constexpr size_t kMaxStringBytes = 4096;
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxSaltBytes = 1024;

// The engine checks the ranges.
Sampling ReadSampling(const JsonObject& fields, const GenerationConfig& defaults) {
  return {
      .temperature = fields.Find<float>("temperature").value_or(defaults.temperature.value_or(1)),
      .top_k = std::max(0, fields.FindInt("top_k", -1).value_or(defaults.top_k.value_or(0))),
      .top_p = fields.Find<float>("top_p").value_or(defaults.top_p.value_or(1)),
      .min_p = fields.Find<float>("min_p").value_or(defaults.min_p.value_or(0)),
      .repetition_penalty = fields.Find<float>("repetition_penalty").value_or(defaults.repetition_penalty.value_or(1)),
      .presence_penalty = fields.Find<float>("presence_penalty").value_or(0),
      .frequency_penalty = fields.Find<float>("frequency_penalty").value_or(0),
  };
}

std::vector<std::string> ReadStrings(const JsonObject& fields, const char* name) {
  const Json* given = fields.Find(name);
  if (given == nullptr) return {};
  std::vector<std::string> strings;
  size_t bytes = 0;
  for (const Json& each : given->is_array() ? *given : Json::array({*given})) {
    if (!each.is_string() || each == "") throw WrongValue(name, "one or more strings that are not empty", each);
    bytes += strings.emplace_back(each.get<std::string>()).size();
    if (strings.size() > kMaxStrings || bytes > kMaxStringBytes) {
      throw FieldError(name, "{} may hold at most {} strings, of {} bytes in all", name, kMaxStrings, kMaxStringBytes);
    }
  }
  return strings;
}

// The engine checks the ids.
std::map<int32_t, float> ReadLogitBias(const JsonObject& fields) {
  constexpr double kLargestBias = 100;  // As in vLLM, which also clamps.
  const std::optional<JsonObject> given = fields.Find<JsonObject>("logit_bias");
  if (!given) return {};
  std::map<int32_t, float> biases;
  for (const auto& [key, value] : given->json().items()) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size())
      throw WrongValue("logit_bias", "keyed by token ids", key);
    if (!value.is_number()) throw WrongValue("logit_bias", "a number for each token", value);
    biases[token] = static_cast<float>(std::clamp(value.get<double>(), -kLargestBias, kLargestBias));
  }
  return biases;
}

std::optional<int> ReadThinkingBudget(const JsonObject& fields, const ServedModel& model) {
  constexpr const char* kField = "thinking_token_budget";
  const int budget = fields.FindInt(kField, -1).value_or(-1);
  if (budget < 0) return std::nullopt;
  const Tokenizer& tokenizer = model.RequireTokenizer(kField);
  if (!tokenizer.FindToken(kThinkOpen) || !tokenizer.FindToken(kThinkClose)) {
    throw FieldError(kField, "{} needs a tokenizer that has {} and {} as tokens", kField, kThinkOpen, kThinkClose);
  }
  return budget;
}

TokenRules ReadTokenRules(const JsonObject& fields, const ServedModel& model, const Request& settings) {
  TokenRules rules{.min_tokens = fields.FindInt("min_tokens", 0).value_or(0),
                   .stop_tokens = *settings.stop_token_ids,
                   .thinking_budget = ReadThinkingBudget(fields, model)};
  const EngineInfo& info = model.info();
  if (!settings.ignore_eos) std::ranges::copy(info.eos_token_ids, std::back_inserter(rules.stop_tokens));
  if (const Json* ids = fields.Find("allowed_token_ids")) {
    rules.allowed = ReadTokenIds(*ids, "allowed_token_ids", info.vocabulary);
    if (rules.allowed.empty()) throw WrongValue("allowed_token_ids", "at least one token id", *ids);
    std::ranges::sort(rules.allowed);
    rules.allowed.erase(std::ranges::unique(rules.allowed).begin(), rules.allowed.end());
  }
  for (const std::string& word : ReadStrings(fields, "bad_words")) {
    const std::string bare = word.substr(std::min(word.find_first_not_of(' '), word.size() - 1));
    for (const std::string& text : {bare, " " + bare}) {
      std::vector<int32_t> tokens = model.RequireTokenizer("bad_words").Encode(text, /*add_special_tokens=*/false);
      // One that the model lacks is never written.
      if (!tokens.empty() && tokens.back() < info.vocabulary) rules.bad_words.push_back(std::move(tokens));
    }
  }
  return rules;
}

}  // namespace

GenerationRequest ReadGenerationRequest(const JsonObject& fields, const ServedModel& model) {
  fields.Refuse({
      {"best_of", "1"},
      {"kv_transfer_params"},
      {"logits_processors", "[]"},
      {"logprob_token_ids", "[]"},
      {"repetition_detection"},
      {"use_beam_search", "false"},
      {"vllm_xargs", "{}"},
  });

  GenerationRequest request;
  request.n = fields.FindInt("n", 1, kMaxChoicesPerPrompt).value_or(request.n);
  request.default_max_tokens = model.defaults().max_new_tokens.value_or(request.default_max_tokens);
  std::vector<std::string> stops = ReadStrings(fields, "stop");
  if (!stops.empty()) model.RequireTokenizer("stop");
  request.stop = StopStrings(std::move(stops));
  request.include_stop_str_in_output = fields.Find<bool>("include_stop_str_in_output").value_or(false);
  request.skip_special_tokens = fields.Find<bool>("skip_special_tokens").value_or(true);

  Request& settings = request.settings;
  settings.sampling = ReadSampling(fields, model.defaults());
  settings.seed = fields.Find<int64_t>("seed");
  if (settings.seed == -1) settings.seed.reset();  // As in vLLM, clients ask for a random seed this way.
  settings.ignore_eos = fields.Find<bool>("ignore_eos").value_or(false);
  settings.logit_bias = Shared(ReadLogitBias(fields));
  settings.cache_salt = fields.Find<std::string>("cache_salt").value_or("");
  if (settings.cache_salt.size() > kMaxSaltBytes) {
    throw FieldError("cache_salt", "cache_salt may have at most {} bytes, not {}", kMaxSaltBytes,
                     settings.cache_salt.size());
  }
  if (model.info().policy == SchedulingPolicy::kPriority) {
    settings.priority = fields.FindInt("priority", std::numeric_limits<int32_t>::min()).value_or(0);
  }
  const int vocabulary = model.info().vocabulary;
  if (const Json* ids = fields.Find("stop_token_ids")) {
    settings.stop_token_ids = Shared(ReadTokenIds(*ids, "stop_token_ids", vocabulary));
    if (ids->size() > kMaxStopTokens) {
      throw FieldError("stop_token_ids", "stop_token_ids may hold at most {} ids, not {}", kMaxStopTokens, ids->size());
    }
  }
  request.rules = ReadTokenRules(fields, model, settings);
  return request;
}

// Agents go by the count in the error when they cut their history, so it is exact unless the excess is vast.
size_t TokensWorthCounting(const JsonObject& fields, const ServedModel& model) {
  if (fields.Find("truncate_prompt_tokens") != nullptr) return Tokenizer::kAll;
  return std::max(size_t{2} * model.info().max_model_len, size_t{1} << 16);
}

void AddPrompt(std::vector<int32_t> tokens, const JsonObject& fields, const ServedModel& model,
               GenerationRequest& request) {
  const bool keep_end = fields.OneOf("truncation_side", {"left", "right"}) != "right";
  std::optional<int> most = fields.FindInt("truncate_prompt_tokens", -1);
  if (most == 0) throw WrongValue("truncate_prompt_tokens", "positive, or -1 for as many as fit", 0);
  if (most == -1) most = std::max(model.info().max_model_len - std::max(request.settings.max_tokens.value_or(1), 1), 1);
  if (most && std::ssize(tokens) > *most) {
    if (keep_end) tokens.erase(tokens.begin(), tokens.end() - *most);
    tokens.resize(*most);
    tokens.shrink_to_fit();
  }
  request.prompts.push_back(std::move(tokens));
}

}  // namespace winnow
