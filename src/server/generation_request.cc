#include "server/generation_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <memory>
#include <span>

#include "base/numeric.h"

namespace winnow {
namespace {

constexpr int kMaxChoicesPerPrompt = 1024;
// Every choice holds a copy of the stop rules, and tries them all on threads that all requests share.
constexpr size_t kMaxStopStrings = 128;
constexpr size_t kMaxStopBytes = 4096;
constexpr size_t kMaxStopTokens = 1024;

// The same tokens at every position. It keeps no state, so a request's choices share one.
class AllowedTokens : public MaskSource {
 public:
  AllowedTokens(std::span<const int32_t> tokens, int vocabulary) : mask_(CeilDiv(vocabulary, 32)) {
    for (const int32_t token : tokens) mask_[token / 32] |= 1U << (token % 32);
  }

  void Allow(std::span<const int32_t> /*output*/, std::span<const int32_t> /*drafts*/,
             std::span<uint32_t> mask) override {
    std::ranges::copy(mask_, mask.begin());
  }

 private:
  std::vector<uint32_t> mask_;
};

// The engine checks the ranges.
Sampling ReadSampling(const Fields& fields, const GenerationConfig& defaults) {
  return {
      .temperature = fields.Float("temperature").value_or(defaults.temperature.value_or(1)),
      .top_k = std::max(0, fields.Int("top_k", -1).value_or(defaults.top_k.value_or(0))),
      .top_p = fields.Float("top_p").value_or(defaults.top_p.value_or(1)),
      .min_p = fields.Float("min_p").value_or(defaults.min_p.value_or(0)),
      .repetition_penalty = fields.Float("repetition_penalty").value_or(defaults.repetition_penalty.value_or(1)),
      .presence_penalty = fields.Float("presence_penalty").value_or(0),
      .frequency_penalty = fields.Float("frequency_penalty").value_or(0),
  };
}

std::vector<std::string> ReadStopStrings(const Fields& fields) {
  const Json* given = fields.Find("stop");
  if (given == nullptr) return {};
  std::vector<std::string> stops;
  size_t bytes = 0;
  for (const Json& stop : given->is_array() ? *given : Json::array({*given})) {
    if (!stop.is_string() || stop == "") throw WrongValue("stop", "one or more strings that are not empty", stop);
    bytes += stops.emplace_back(stop.get<std::string>()).size();
    if (stops.size() > kMaxStopStrings || bytes > kMaxStopBytes) {
      throw FieldError("stop", "stop may hold at most {} strings, of {} bytes in all", kMaxStopStrings, kMaxStopBytes);
    }
  }
  return stops;
}

}  // namespace

GenerationRequest ReadGenerationRequest(const Fields& fields, const ServedModel& model) {
  fields.Refuse({
      {"bad_words", "[]"},
      {"best_of", "1"},
      {"guided_choice"},
      {"guided_grammar"},
      {"guided_json"},
      {"guided_regex"},
      {"kv_transfer_params"},
      {"logit_bias", "{}"},
      {"logits_processors", "[]"},
      {"logprob_token_ids", "[]"},
      {"min_tokens", "0"},
      {"prompt_logprobs"},
      {"repetition_detection"},
      {"response_format", R"({"type": "text"})"},
      {"return_tokens_as_token_ids", "false"},
      {"structural_tag"},
      {"structured_outputs"},
      {"thinking_token_budget"},
      {"truncate_prompt_tokens"},
      {"use_beam_search", "false"},
      {"vllm_xargs", "{}"},
  });

  GenerationRequest request;
  request.n = fields.Int("n", 1, kMaxChoicesPerPrompt).value_or(request.n);
  request.default_max_tokens = model.defaults().max_new_tokens.value_or(request.default_max_tokens);
  request.stop = ReadStopStrings(fields);
  if (!request.stop.empty()) model.RequireTokenizer("stop");
  request.include_stop_str_in_output = fields.Bool("include_stop_str_in_output").value_or(false);
  request.skip_special_tokens = fields.Bool("skip_special_tokens").value_or(true);

  Request& settings = request.settings;
  settings.sampling = ReadSampling(fields, model.defaults());
  settings.seed = fields.Int64("seed");
  if (settings.seed == -1) settings.seed.reset();  // As in vLLM, clients ask for a random seed this way.
  settings.ignore_eos = fields.Bool("ignore_eos").value_or(false);
  const int vocabulary = model.info().vocabulary;
  if (const Json* ids = fields.Find("stop_token_ids")) {
    settings.stop_token_ids = ReadTokenIds(*ids, "stop_token_ids", vocabulary);
    if (ids->size() > kMaxStopTokens) {
      throw FieldError("stop_token_ids", "stop_token_ids may hold at most {} ids, not {}", kMaxStopTokens, ids->size());
    }
  }
  if (const Json* ids = fields.Find("allowed_token_ids")) {
    const std::vector<int32_t> allowed = ReadTokenIds(*ids, "allowed_token_ids", vocabulary);
    if (allowed.empty()) throw WrongValue("allowed_token_ids", "at least one token id", *ids);
    settings.mask_source = std::make_shared<AllowedTokens>(allowed, vocabulary);
  }
  return request;
}

}  // namespace winnow
