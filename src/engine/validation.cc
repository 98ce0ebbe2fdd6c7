#include "engine/validation.h"

#include <cmath>
#include <span>
#include <string_view>

#include "base/error.h"

namespace winnow {
namespace {

template <typename T>
void Require(bool holds, const char* field, std::string_view rule, T value) {
  if (!holds) throw FieldError(field, "{} must be {}, but is {}.", field, rule, value);
}

void ValidateTokens(const char* field, std::span<const int32_t> tokens, int vocabulary) {
  for (const int32_t token : tokens) {
    if (token < 0 || token >= vocabulary) {
      throw FieldError(field, "{} holds the token id {}, but ids run from 0 to {}.", field, token, vocabulary - 1);
    }
  }
}

void ValidateBiases(const std::map<int32_t, float>& biases, int vocabulary) {
  if (biases.size() > kMaxBiases) {
    throw FieldError("logit_bias", "logit_bias may name at most {} tokens, not {}.", kMaxBiases, biases.size());
  }
  for (const auto& [token, bias] : biases) {
    ValidateTokens("logit_bias", {&token, 1}, vocabulary);
    Require(std::isfinite(bias), "logit_bias", "finite", bias);
  }
}

void ValidateAlternatives(const char* field, int count, int most) {
  Require(count >= 0 && count <= most, field, fmt::format("from 0 to {} (see --max-logprobs)", most), count);
}

void ValidateLength(const Request& request, int max_model_len) {
  if (request.prompt.empty()) throw FieldError("prompt", "The prompt must hold at least one token.");
  const int output = request.max_tokens.value_or(1);
  Require(output >= 0, "max_tokens", "at least 0", output);
  const int64_t input = std::ssize(request.prompt);
  if (input + output <= max_model_len) return;
  throw FieldError(input >= max_model_len ? "prompt" : "max_tokens", "{}",
                   DescribeOverflow(max_model_len, output, input));
}

}  // namespace

// Each comparison is false for NaN.
void ValidateSampling(const Sampling& sampling) {
  Require(sampling.temperature >= 0 && std::isfinite(sampling.temperature), "temperature", "finite and at least 0",
          sampling.temperature);
  Require(sampling.top_k >= -1, "top_k", "positive, or 0 or -1 for no limit", sampling.top_k);
  Require(sampling.top_p > 0 && sampling.top_p <= 1, "top_p", "above 0 and at most 1", sampling.top_p);
  Require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p", "from 0 to 1", sampling.min_p);
  Require(sampling.repetition_penalty > 0 && std::isfinite(sampling.repetition_penalty), "repetition_penalty",
          "finite and above 0", sampling.repetition_penalty);
  Require(std::abs(sampling.presence_penalty) <= 2, "presence_penalty", "from -2 to 2", sampling.presence_penalty);
  Require(std::abs(sampling.frequency_penalty) <= 2, "frequency_penalty", "from -2 to 2", sampling.frequency_penalty);
}

std::string DescribeOverflow(int max_model_len, int output_tokens, int64_t input_tokens) {
  return fmt::format(
      "This model's maximum context length is {} tokens, but you requested {} output tokens after at least {} input "
      "tokens. Shorten the prompt or ask for less output. (context_length_exceeded)",
      max_model_len, output_tokens, input_tokens);
}

void ValidateRequest(const Request& request, const EngineInfo& info) {
  ValidateLength(request, info.max_model_len);
  ValidateTokens("prompt", request.prompt, info.vocabulary);
  ValidateTokens("stop_token_ids", *request.stop_token_ids, info.vocabulary);
  ValidateSampling(request.sampling);
  ValidateBiases(*request.logit_bias, info.vocabulary);
  ValidateAlternatives("logprobs", request.logprobs.value_or(0), info.max_logprobs);
  ValidateAlternatives("prompt_logprobs", request.prompt_logprobs.value_or(0), info.max_logprobs);
}

}  // namespace winnow
