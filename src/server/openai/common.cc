#include "server/openai/common.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <ctime>
#include <vector>

namespace winnow {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

const char* OpenAiErrorType(int status) {
  if (status == 403) return "PermissionDeniedError";
  if (status == 404) return "NotFoundError";
  if (status == 503) return "ServiceUnavailableError";
  return status < 500 ? "BadRequestError" : "InternalServerError";
}

}  // namespace

HttpResponse OpenAiError(const Failure& failure) {
  if (failure.status == 401) return {.status = 401, .body = R"({"error":"Unauthorized"})"};  // As vLLM words it.
  const Json error = {{"message", failure.message},
                      {"type", OpenAiErrorType(failure.status)},
                      {"param", failure.field ? Json(*failure.field) : Json()},
                      {"code", failure.code ? Json(*failure.code) : Json(failure.status)}};
  return {.status = failure.status, .body = DumpJson({{"error", error}})};
}

ChoicesWriter::ChoicesWriter(const Names& names, const ServedModel& model, const JsonObject& fields,
                             const Caller& caller)
    : names_(names),
      id_(caller.ReplyId(names.id_prefix)),
      created_(std::time(nullptr)),
      model_(model),
      tokens_as_ids_(fields.Find<bool>("return_tokens_as_token_ids").value_or(model.api().return_tokens_as_token_ids)),
      final_usage_(model.api().force_include_usage),
      continuous_usage_(final_usage_) {
  if (const std::optional<JsonObject> options = fields.Find<JsonObject>("stream_options")) {
    final_usage_ |= options->Find<bool>("include_usage").value_or(false);
    continuous_usage_ |= options->Find<bool>("continuous_usage_stats").value_or(false) && final_usage_;
  }
}

void ChoicesWriter::Whole(std::span<const ChoiceEvent> choices, const Usage& usage) {
  Json body = Envelope(names_.object);
  body["choices"] = outbox().Array(choices.size(), [this, choices](size_t i) { return WholeChoice(choices[i]); });
  body["usage"] = UsageJson(usage);
  AddPromptFields(choices.front(), body);
  outbox().AddJson(body);
}

void ChoicesWriter::Stream(const ChoiceEvent& event, const Usage& usage) {
  std::vector<Json> chunks;
  AddChunks(event, [&]() -> Json& { return chunks.emplace_back(Envelope(names_.chunk_object)); });
  for (Json& chunk : chunks) {
    if (continuous_usage_) chunk["usage"] = UsageJson(usage);
    outbox().AddEvent("", chunk);
  }
}

void ChoicesWriter::EndStream(const Usage& usage) {
  if (final_usage_) {
    Json chunk = Envelope(names_.chunk_object);
    chunk["usage"] = UsageJson(usage);
    outbox().AddEvent("", chunk);
  }
  outbox().AddText(kDone);
}

void ChoicesWriter::FailStream(const Failure& failure) {
  outbox().AddText(fmt::format("data: {}\n\n{}", OpenAiError(failure).body, kDone));
}

Json ChoicesWriter::Envelope(std::string_view object) const {
  return {{"id", id_},
          {"object", object},
          {"created", created_},
          {"model", model_.names().front()},
          {"choices", Json::array()}};
}

Json ChoicesWriter::UsageJson(const Usage& usage) const {
  Json json = {{"prompt_tokens", usage.prompt_tokens},
               {"completion_tokens", usage.completion_tokens},
               {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
  if (model_.api().prompt_tokens_details) json["prompt_tokens_details"]["cached_tokens"] = usage.cached_tokens;
  return json;
}

Json ChoicesWriter::PromptLogprobs(const ChoiceEvent& event) {
  return outbox().Array(1 + event.prompt_logprobs.size(), [this, &event](size_t index) {
    Json candidates;
    if (index == 0) return candidates;
    const auto add = [&](TokenLogprob scored, const Json& rank) {
      candidates[std::to_string(scored.token)] = {
          {"logprob", WireLogprob(scored.logprob)}, {"rank", rank}, {"decoded_token", TokenText(scored.token)}};
    };
    const Logprobs& position = event.prompt_logprobs[index - 1];
    add(position.chosen, nullptr);  // Its rank is known only if it is among the others.
    for (size_t i = 0; i < position.top.size(); ++i) add(position.top[i], i + 1);
    return candidates;
  });
}

std::optional<int> ReadPromptLogprobs(const JsonObject& fields, const ServedModel& model) {
  const std::optional<int> alternatives = fields.FindInt("prompt_logprobs", 0, model.info().max_logprobs);
  if (alternatives && fields.Find<bool>("stream").value_or(false)) {
    throw FieldError("prompt_logprobs", "prompt_logprobs cannot be streamed");
  }
  return alternatives;
}

void AddFinish(const ChoiceEvent& event, Json& choice) {
  choice["finish_reason"] = event.finish ? Json(FinishReasonName(event.finish->reason)) : Json();
  if (event.finish && event.finish->calls_tools) choice["finish_reason"] = "tool_calls";
  Json& stop_reason = choice["stop_reason"];
  if (!event.finish) return;
  if (event.finish->stop_string) stop_reason = *event.finish->stop_string;
  if (event.finish->stop_token) stop_reason = *event.finish->stop_token;
}

double WireLogprob(float logprob) { return std::fmax(logprob, -9999.0F); }

}  // namespace winnow
