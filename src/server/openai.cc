#include "server/openai.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <ctime>
#include <vector>

namespace winnow {
namespace {

const char* ErrorType(int status) {
  if (status == 404) return "NotFoundError";
  if (status == 503) return "ServiceUnavailableError";
  return status < 500 ? "BadRequestError" : "InternalServerError";
}

Json UsageJson(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

}  // namespace

HttpResponse OpenAiError(const Failure& failure) {
  const Json error = {{"message", failure.message},
                      {"type", ErrorType(failure.status)},
                      {"param", failure.field ? Json(*failure.field) : Json()},
                      {"code", failure.status}};
  return {.status = failure.status, .body = DumpJson({{"error", error}})};
}

ChoicesWriter::ChoicesWriter(const Names& names, const ServedModel& model, const Fields& fields)
    : names_(names), id_(NewId(names.id_prefix)), created_(std::time(nullptr)), model_(model.names().front()) {
  if (const std::optional<Fields> options = fields.Object("stream_options")) {
    final_usage_ = options->Bool("include_usage").value_or(false);
    continuous_usage_ = options->Bool("continuous_usage_stats").value_or(false) && final_usage_;
  }
}

HttpResponse ChoicesWriter::Whole(std::span<const ChoiceEvent> choices, const Usage& usage) {
  Json body = Envelope(names_.object);
  body["usage"] = UsageJson(usage);
  for (const ChoiceEvent& whole : choices) AddChoice(whole, body);
  return {.body = DumpJson(body)};
}

void ChoicesWriter::Stream(const ChoiceEvent& event, const Usage& usage, std::string& stream) {
  std::vector<Json> chunks;
  AddChunks(event, [&]() -> Json& { return chunks.emplace_back(Envelope(names_.chunk_object)); });
  for (Json& chunk : chunks) {
    if (continuous_usage_) chunk["usage"] = UsageJson(usage);
    AddEvent("", DumpJson(chunk), stream);
  }
}

void ChoicesWriter::EndStream(const Usage& usage, std::string& stream) {
  if (final_usage_) {
    Json chunk = Envelope(names_.chunk_object);
    chunk["usage"] = UsageJson(usage);
    AddEvent("", DumpJson(chunk), stream);
  }
  AddEvent("", "[DONE]", stream);
}

void ChoicesWriter::FailStream(const Failure& failure, std::string& stream) {
  AddEvent("", OpenAiError(failure).body, stream);
  AddEvent("", "[DONE]", stream);
}

Json ChoicesWriter::Envelope(std::string_view object) const {
  return {{"id", id_}, {"object", object}, {"created", created_}, {"model", model_}, {"choices", Json::array()}};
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
