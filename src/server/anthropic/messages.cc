#include "server/anthropic/messages.h"

#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <utility>

#include "server/anthropic/messages_request.h"
#include "server/chat/chat_request.h"
#include "server/reply/block_writer.h"
#include "server/request_fields.h"

namespace winnow {
namespace {

using enum ReplyPart::Kind;

// Clients insist on one, and send it back. Nothing here checks it.
constexpr const char* kSignature = "unsigned";

const char* AnthropicErrorType(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 413) return "request_too_large";
  return status < 500 ? "invalid_request_error" : "api_error";
}

const char* StopReason(const Finish& finish) {
  if (finish.reason == FinishReason::kLength) return "max_tokens";
  if (finish.stop_string) return "stop_sequence";
  return finish.calls_tools ? "tool_use" : "end_turn";
}

// Here the three kinds of input add up to the prompt.
Json UsageJson(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens}};
}

class MessageWriter : public BlockWriter {
 public:
  MessageWriter(const ServedModel& model, const Caller& caller)
      : message_({{"id", caller.ReplyId("msg_")},
                  {"type", "message"},
                  {"role", "assistant"},
                  {"model", model.names().front()},
                  {"content", Json::array()},
                  {"stop_reason", nullptr},
                  {"stop_sequence", nullptr}}) {}

  HttpResponse Fail(const Failure& failure) override { return AnthropicError(failure); }

 private:
  void Begin(const Usage& usage) override {
    message_["usage"] = UsageJson(usage);
    Send("message_start", {{"message", message_}});
  }

  void KeepAlive() override { Send("ping", Json::object()); }

  void Open() override {
    Json& opened = message_["content"].emplace_back();
    if (block().kind == kReasoning) {
      opened = {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
    } else if (block().kind == kContent) {
      opened = {{"type", "text"}, {"text", ""}};
    } else {
      opened = {{"type", "tool_use"}, {"id", NewId("toolu_")}, {"name", block().name}, {"input", Json::object()}};
    }
    Send("content_block_start", {{"index", Index()}, {"content_block", opened}});
  }

  void Extend(const std::string& text) override {
    if (block().kind == kReasoning) SendDelta("thinking_delta", "thinking", text);
    if (block().kind == kContent) SendDelta("text_delta", "text", text);
    if (block().kind == kCall) SendDelta("input_json_delta", "partial_json", text);
  }

  void Close(bool /*cut*/) override {
    Json& closed = message_["content"].back();
    if (block().kind == kReasoning) {
      closed["thinking"] = block().text;
      closed["signature"] = kSignature;
      SendDelta("signature_delta", "signature", kSignature);
    } else if (block().kind == kContent) {
      closed["text"] = block().text;
    } else {
      closed["input"] = ParseJsonObjectOrEmpty(block().text);
    }
    Send("content_block_stop", {{"index", Index()}});
  }

  void End(const Finish& finish, const Usage& usage) override {
    const Json ending = {{"stop_reason", StopReason(finish)},
                         {"stop_sequence", finish.stop_string ? Json(*finish.stop_string) : Json()}};
    message_.update(ending);
    message_["usage"] = UsageJson(usage);
    Send("message_delta", {{"delta", ending}, {"usage", UsageJson(usage)}});
    Send("message_stop", Json::object());
  }

  void FailStream(const Failure& failure) override { SendEvent("error", Json::parse(AnthropicError(failure).body)); }

  const Json& Body() const override { return message_; }

  size_t Index() const { return message_["content"].size() - 1; }

  void SendDelta(const char* type, const char* key, const std::string& text) {
    Send("content_block_delta", {{"index", Index()}, {"delta", {{"type", type}, {key, text}}}});
  }

  void Send(const char* type, const Json& fields) {
    Json event = {{"type", type}};
    event.update(fields);
    SendEvent(type, event);
  }

  Json message_;
};

}  // namespace

HttpReply StartMessage(ServedModel& model, const JsonObject& fields, const Caller& caller) try {
  fields.Require("max_tokens");
  // The request has only the newest turn. On this code, Anthropic's SDK sends the whole conversation instead.
  if (const auto thread = fields.Find<JsonObject>("thread"); thread && thread->Find<std::string>("type") != "create") {
    return AnthropicError({.status = 400,
                           .message = "No thread is stored. Leave out thread, and send the whole conversation.",
                           .code = "thread_unsupported_request"});
  }
  const Json chat = MessagesToChat(fields, model.RequirePrompter().parts());
  GenerationRequest request = ReadChatRequest(JsonObject(chat), model);
  if (const std::optional<Failure> overflow = FitToContext(model, request)) return AnthropicError(*overflow);
  if (request.grammar && request.grammar->field == "response_format") request.grammar->field = "output_config.format";
  return StartReply(model, fields, std::move(request), std::make_unique<MessageWriter>(model, caller), caller);
} catch (const FieldError& error) {
  throw Renamed(error, {{"prompt", "messages"},
                        {"stop", "stop_sequences"},
                        {"response_format", "output_config.format"},
                        {"response_format.json_schema.schema", "output_config.format.schema"}});
}

HttpResponse CountMessageTokens(const ServedModel& model, const JsonObject& fields) {
  const Json chat = MessagesToChat(fields, model.RequirePrompter().parts());
  return {.body = DumpJson({{"input_tokens", model.EncodeChat(JsonObject(chat)).size()}})};
}

HttpResponse AnthropicError(const Failure& failure) {
  Json error = {{"type", AnthropicErrorType(failure.status)}, {"message", failure.message}};
  if (failure.code) error["details"]["error_code"] = *failure.code;
  return {.status = failure.status, .body = DumpJson({{"type", "error"}, {"error", error}})};
}

}  // namespace winnow
