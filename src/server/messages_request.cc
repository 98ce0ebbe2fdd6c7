#include "server/messages_request.h"

#include <nlohmann/json.hpp>

#include <string>
#include <utility>
#include <vector>

#include "server/chat_request.h"

namespace winnow {
namespace {

Json TextPart(std::string text) { return {{"type", "text"}, {"text", std::move(text)}}; }

bool HasString(const Fields& fields, const char* name) {
  const Json* value = fields.Find(name);
  return value != nullptr && value->is_string();
}

void AddSystem(const Fields& holder, const char* name, Json& messages) {
  if (HasString(holder, name)) return messages.push_back({{"role", "system"}, {"content", holder.Require(name)}});
  std::vector<std::string> texts;
  for (const Fields& block : holder.Objects(name)) {
    block.RequireOneOf("type", {"text"});
    std::string text = block.RequireString("text");
    // Claude Code's changes with each request, and would keep any prefix from being cached.
    if (!text.starts_with("x-anthropic-billing-header")) texts.push_back(std::move(text));
  }
  if (!texts.empty()) messages.push_back({{"role", "system"}, {"content", JoinLines(texts)}});
}

Json ReadToolResult(const Fields& result) {
  Json message = {{"role", "tool"}, {"tool_call_id", result.RequireString("tool_use_id")}};
  std::vector<std::string> texts;
  Json parts = Json::array();
  if (HasString(result, "content")) {
    texts.push_back(result.RequireString("content"));
  } else {
    for (const Fields& block : result.Objects("content")) {
      if (block.RequireOneOf("type", {"text", "tool_reference"}) == "text") {
        texts.push_back(block.RequireString("text"));
      } else {
        parts.push_back({{"type", "tool_reference"}, {"name", block.RequireString("tool_name")}});
      }
    }
  }
  if (!parts.empty() && !texts.empty()) parts.push_back(TextPart(JoinLines(texts)));
  message["content"] = parts.empty() ? Json(JoinLines(texts)) : std::move(parts);
  return message;
}

// Results become messages of their own, ahead of what the user says with them.
void AddUser(const Fields& message, Json& messages) {
  std::vector<std::string> texts;
  const std::vector<Fields> blocks = message.Objects("content");
  for (const Fields& block : blocks) {
    if (block.RequireOneOf("type", {"text", "tool_result"}) == "text") {
      texts.push_back(block.RequireString("text"));
    } else {
      messages.push_back(ReadToolResult(block));
    }
  }
  if (!texts.empty() || blocks.empty()) messages.push_back({{"role", "user"}, {"content", JoinLines(texts)}});
}

Json ReadAssistant(const Fields& message) {
  Json result = {{"role", "assistant"}};
  std::string text;
  std::string reasoning;
  for (const Fields& block : message.Objects("content")) {
    const std::string type = block.RequireOneOf("type", {"text", "thinking", "redacted_thinking", "tool_use"});
    if (type == "text") text += block.RequireString("text");
    if (type == "thinking") reasoning += block.RequireString("thinking");
    if (type != "tool_use") continue;
    const Fields input(block.Require("input"), block.Path("input"));
    result["tool_calls"].push_back(
        {{"id", block.RequireString("id")},
         {"type", "function"},
         {"function", {{"name", block.RequireString("name")}, {"arguments", input.json()}}}});
  }
  result["content"] = text;
  if (!reasoning.empty()) result["reasoning"] = reasoning;
  return result;
}

// A system message stays where it is. Moved to the front, each new one would void the cached prefix.
Json ReadMessages(const Fields& request) {
  Json messages = Json::array();
  AddSystem(request, "system", messages);
  const std::vector<Fields> given = request.Objects("messages");
  if (given.empty()) throw FieldError("messages", "messages must hold at least one message");
  for (const Fields& message : given) {
    const std::string role = message.RequireOneOf("role", {"user", "assistant", "system"});
    if (const Json& content = message.Require("content"); content.is_string()) {
      messages.push_back({{"role", role}, {"content", content}});
    } else if (role == "system") {
      AddSystem(message, "content", messages);
    } else if (role == "user") {
      AddUser(message, messages);
    } else {
      messages.push_back(ReadAssistant(message));
    }
  }
  return messages;
}

void AddTools(const Fields& request, Json& chat) {
  for (const Fields& tool : request.Objects("tools")) {
    tool.OneOf("type", {"custom"});  // The others are run or defined by Anthropic.
    Json function = {{"name", tool.RequireString("name")}};
    if (const auto description = tool.String("description")) function["description"] = *description;
    function["parameters"] = Fields(tool.Require("input_schema"), tool.Path("input_schema")).json();
    for (const char* flag : {"strict", "defer_loading"}) {
      if (tool.Bool(flag).value_or(false)) function[flag] = true;
    }
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  const std::optional<Fields> choice = request.Object("tool_choice");
  if (!choice) return;
  const std::string type = choice->RequireOneOf("type", {"auto", "any", "tool", "none"});
  chat["tool_choice"] = type == "any" ? "required" : type;
  if (type == "tool") chat["tool_choice"] = {{"function", {{"name", choice->RequireString("name")}}}};
  chat["parallel_tool_calls"] = !choice->Bool("disable_parallel_tool_use").value_or(false);
}

void AddThinking(const Fields& request, Json& chat) {
  const std::optional<Fields> thinking = request.Object("thinking");
  if (!thinking) return;
  const bool enabled = thinking->RequireOneOf("type", {"enabled", "adaptive", "disabled"}) != "disabled";
  const std::optional<Fields> given = request.Object("chat_template_kwargs");
  if (given && (given->Find("thinking") != nullptr || given->Find("enable_thinking") != nullptr)) return;
  chat["chat_template_kwargs"]["enable_thinking"] = enabled;
}

void AddOutputConfig(const Fields& request, Json& chat) {
  std::optional<Fields> format = request.Object("output_format");  // Its place while it was in beta.
  if (const std::optional<Fields> config = request.Object("output_config")) {
    if (const auto effort = config->OneOf("effort", {"low", "medium", "high", "xhigh", "max"})) {
      chat["reasoning_effort"] = *effort;
    }
    if (config->Find("format") != nullptr) format = config->Object("format");
  }
  if (!format) return;
  format->RequireOneOf("type", {"json_schema"});
  chat["response_format"] = {{"type", "json_schema"}, {"json_schema", {{"schema", format->Require("schema")}}}};
}

}  // namespace

Json MessagesToChat(const Fields& request) {
  request.Refuse({{"container"}, {"mcp_servers", "[]"}});
  Json chat = CopySharedFields(request);
  chat["messages"] = ReadMessages(request);
  if (const Json& messages = chat["messages"];
      !messages.empty() && messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls")) {
    chat["add_generation_prompt"] = false;
    chat["continue_final_message"] = true;
  }
  if (const Json* limit = request.Find("max_tokens")) chat["max_tokens"] = *limit;
  if (const Json* stops = request.Find("stop_sequences")) chat["stop"] = *stops;
  AddTools(request, chat);
  AddThinking(request, chat);
  AddOutputConfig(request, chat);
  return chat;
}

}  // namespace winnow
