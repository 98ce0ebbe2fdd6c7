#include "server/openai/responses.h"

#include <nlohmann/json.hpp>

#include <ctime>
#include <memory>
#include <string>
#include <utility>

#include "server/chat/chat_request.h"
#include "server/openai/common.h"
#include "server/openai/responses_request.h"
#include "server/reply/block_writer.h"
#include "server/request_fields.h"

namespace winnow {
namespace {

using enum ReplyPart::Kind;

HttpResponse NoPreviousResponse() {
  return OpenAiError({404, "previous_response_id names no response, since none is stored. Send its items in input.",
                      "previous_response_id"});
}

// An error in the chat request, as one in the request that it was made from.
FieldError WithOwnFieldName(const FieldError& error, const JsonObject& fields) {
  if (fields.Find("prompt") != nullptr) return error;  // This protocol has one of its own.
  return Renamed(error, {{"prompt", "input"},
                         {"messages", "input"},
                         {"max_tokens", "max_output_tokens"},
                         {"reasoning_effort", "reasoning.effort"},
                         {"response_format", "text.format"},
                         {"response_format.json_schema.schema", "text.format.schema"}});
}

Json NewResponse(const ServedModel& model, const std::string& id) {
  return {{"id", id},
          {"object", "response"},
          {"created_at", std::time(nullptr)},
          {"model", model.names().front()},
          {"status", "in_progress"},
          {"error", nullptr},
          {"incomplete_details", nullptr},
          {"output", Json::array()},
          {"usage", nullptr},
          {"store", false},
          {"parallel_tool_calls", true},
          {"tool_choice", "auto"},
          {"tools", Json::array()}};
}

class ResponseWriter : public BlockWriter {
 public:
  // A response repeats its request's settings.
  ResponseWriter(const ServedModel& model, const JsonObject& request, const Caller& caller, ResponsesTools tools)
      : response_(NewResponse(model, caller.ReplyId("resp_"))), tools_(std::move(tools)) {
    for (const char* name : {"parallel_tool_calls", "tool_choice", "tools", "instructions", "max_output_tokens",
                             "metadata", "reasoning", "temperature", "text", "top_p", "truncation"}) {
      if (const Json* value = request.Find(name))
        repeated_bytes_ += (response_[name] = outbox().Compact(*value)).get_binary().size();
    }
  }

  size_t repeated_bytes() const { return repeated_bytes_; }

  HttpResponse Fail(const Failure& failure) override { return OpenAiError(failure); }

 private:
  void Begin(const Usage& /*usage*/) override {
    Send("created", {{"response", response_}});
    Send("in_progress", {{"response", response_}});
  }

  void KeepAlive() override { Send("in_progress", {{"response", response_}}); }

  void Open() override {
    item_ = NewItem();
    item_["status"] = "in_progress";
    Send("output_item.added", {{"output_index", Index()}, {"item", item_}});
    if (block().kind != kCall) SendOfItem("content_part.added", {{"part", Part()}});
  }

  void Extend(const std::string& text) override {
    if (block().kind == kReasoning) {
      SendOfItem("reasoning_text.delta", {{"delta", text}});
    } else if (block().kind == kContent) {
      SendOfItem("output_text.delta", {{"delta", text}, {"logprobs", Json::array()}});
    } else if (Tool().kind == ResponsesTool::Kind::kFunction) {
      SendOfItem("function_call_arguments.delta", {{"delta", text}});
    }
  }

  void Close(bool cut) override {
    (block().kind == kCall) ? CloseCall() : CloseText();
    item_["status"] = cut ? "incomplete" : "completed";
    Send("output_item.done", {{"output_index", Index()}, {"item", item_}});
    response_["output"].push_back(std::move(item_));
  }

  void CloseText() {
    if (block().kind == kReasoning) {
      SendOfItem("reasoning_text.done", {{"text", block().text}});
    } else {
      SendOfItem("output_text.done", {{"text", block().text}, {"logprobs", Json::array()}});
    }
    item_["content"].push_back(Part());
    SendOfItem("content_part.done", {{"part", Part()}});
  }

  void CloseCall() {
    if (Tool().kind == ResponsesTool::Kind::kSearch) {
      item_["arguments"] = ParseJsonObjectOrEmpty(block().text);
      return;
    }
    if (Tool().kind == ResponsesTool::Kind::kFunction) {
      item_["arguments"] = block().text;
      return SendOfItem("function_call_arguments.done", {{"name", Tool().name}, {"arguments", block().text}});
    }
    const Json input = ParseJsonObjectOrEmpty(block().text).value(kCustomInput, Json(""));
    const Json& text = item_["input"] = input.is_string() ? input : Json(DumpJson(input));
    SendOfItem("custom_tool_call_input.delta", {{"delta", text}});
    SendOfItem("custom_tool_call_input.done", {{"input", text}});
  }

  void End(const Finish& finish, const Usage& usage) override {
    const bool cut = finish.reason == FinishReason::kLength;
    if (cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = {{"input_tokens", usage.prompt_tokens},
                          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                          {"output_tokens", usage.completion_tokens},
                          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    Settle(cut ? "incomplete" : "completed");
  }

  void FailStream(const Failure& failure) override {
    response_["error"] = {{"code", "server_error"}, {"message", failure.message}};
    Settle("failed");
  }

  void Settle(const char* status) {
    response_["status"] = status;
    Send(status, {{"response", response_}});
  }

  const Json& Body() const override { return response_; }

  Json NewItem() const {
    const Json none = Json::array();
    if (block().kind == kReasoning) {
      return {{"id", NewId("rs_")}, {"type", "reasoning"}, {"summary", none}, {"content", none}};
    }
    if (block().kind == kContent) {
      return {{"id", NewId("msg_")}, {"type", "message"}, {"role", "assistant"}, {"content", none}};
    }
    const ResponsesTool tool = Tool();
    if (tool.kind == ResponsesTool::Kind::kSearch) {
      return {{"id", NewId("tsc_")},
              {"type", "tool_search_call"},
              {"call_id", NewId("call_")},
              {"execution", "client"},
              {"arguments", Json::object()}};
    }
    const bool custom = tool.kind == ResponsesTool::Kind::kCustom;
    Json call = {{"id", NewId(custom ? "ctc_" : "fc_")},
                 {"type", custom ? "custom_tool_call" : "function_call"},
                 {"call_id", NewId("call_")},
                 {"name", tool.name},
                 {custom ? "input" : "arguments", ""}};
    if (tool.space) call["namespace"] = *tool.space;
    return call;
  }

  Json Part() const {
    if (block().kind == kReasoning) return {{"type", "reasoning_text"}, {"text", block().text}};
    return {{"type", "output_text"}, {"text", block().text}, {"annotations", Json::array()}};
  }

  // The model may call one that was not declared.
  ResponsesTool Tool() const {
    const auto declared = tools_.find(block().name);
    return declared != tools_.end() ? declared->second : ResponsesTool{.name = block().name};
  }

  size_t Index() const { return response_["output"].size(); }

  void SendOfItem(const char* type, Json fields) {
    fields["item_id"] = item_["id"];
    fields["output_index"] = Index();
    if (block().kind != kCall) fields["content_index"] = 0;
    Send(type, fields);
  }

  void Send(const char* type, const Json& fields) {
    const std::string name = fmt::format("response.{}", type);
    Json event = {{"type", name}, {"sequence_number", sequence_++}};
    event.update(fields);
    SendEvent(name, event);
  }

  Json response_;  // With the items that are closed.
  Json item_;      // The open one.
  ResponsesTools tools_;
  size_t repeated_bytes_ = 0;
  int sequence_ = 0;
};

}  // namespace

HttpReply StartResponse(ServedModel& model, const JsonObject& fields, const Caller& caller) try {
  if (fields.Find("previous_response_id") != nullptr) return NoPreviousResponse();
  ResponsesTools tools;
  const Json chat = ResponsesToChat(fields, model, tools);
  GenerationRequest request = ReadChatRequest(JsonObject(chat), model);
  if (const std::optional<Failure> overflow = FitToContext(model, request)) return OpenAiError(*overflow);
  if (request.grammar && request.grammar->field == "response_format") request.grammar->field = "text.format";
  auto writer = std::make_unique<ResponseWriter>(model, fields, caller, std::move(tools));
  request.other_bytes += writer->repeated_bytes();
  return StartReply(model, fields, std::move(request), std::move(writer), caller);
} catch (const FieldError& error) {
  throw WithOwnFieldName(error, fields);
}

HttpResponse CountResponseTokens(const ServedModel& model, const JsonObject& fields) try {
  if (fields.Find("previous_response_id") != nullptr) return NoPreviousResponse();
  ResponsesTools tools;
  const Json chat = ResponsesToChat(fields, model, tools);
  const size_t count = model.EncodeChat(JsonObject(chat)).size();
  return {.body = DumpJson({{"object", "response.input_tokens"}, {"input_tokens", count}})};
} catch (const FieldError& error) {
  throw WithOwnFieldName(error, fields);
}

}  // namespace winnow
