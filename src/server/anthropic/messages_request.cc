#include "server/anthropic/messages_request.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "server/chat/chat_request.h"
#include "server/request_fields.h"

namespace winnow {
namespace {

bool IsOneOf(std::string_view type, std::initializer_list<std::string_view> types) {
  return std::ranges::find(types, type) != types.end();
}

std::optional<std::string> ReadEffort(const JsonObject& config) {
  return config.OneOf("effort", {"low", "medium", "high", "xhigh", "max"});
}

Json ReadTool(const JsonObject& tool) {
  tool.OneOf("type", {"custom"});  // The others are run or defined by Anthropic.
  Json function = {{"name", tool.Get<std::string>("name")}};
  if (const auto description = tool.Find<std::string>("description")) function["description"] = *description;
  function["parameters"] = JsonObject(tool.Require("input_schema"), tool.Path("input_schema")).json();
  for (const char* flag : {"strict", "defer_loading"}) {
    if (tool.Find<bool>(flag).value_or(false)) function[flag] = true;
  }
  return function;
}

// A request's messages, and its tools and effort as those leave them.
class Conversation {
 public:
  Conversation(const JsonObject& request, const ContentParts& parts) : parts_(parts) {
    for (const JsonObject& tool : request.Objects("tools")) Offer(ReadTool(tool));
    Add("system", request, "system");
    const std::vector<JsonObject> messages = request.Objects("messages");
    if (messages.empty()) throw FieldError("messages", "messages must hold at least one message");
    // A system message stays where it is. Moved to the front, each new one would void the cached prefix.
    const auto is_users = [](const JsonObject& message) { return message.Find<std::string>("role") == "user"; };
    const auto last_turn = std::find_if(messages.rbegin(), messages.rend(), is_users).base();
    for (auto message = messages.begin(); message != messages.end(); ++message) {
      const std::string role = message->RequireOneOf("role", {"user", "assistant", "system"});
      if (const auto config = message->Find<JsonObject>("output_config")) {
        if (auto effort = ReadEffort(*config)) effort_ = std::move(effort);
      } else {
        message->Require("content");
      }
      if (message >= last_turn || message->Find<std::string>("clear_at") != "next_user_message")
        Add(role, *message, "content");
    }
  }

  void MoveTo(Json& chat) {
    chat["messages"] = std::move(messages_);
    if (effort_) chat["reasoning_effort"] = *effort_;
    for (Json& function : functions_) {
      if (!function.is_null()) chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
    }
  }

 private:
  // Results become messages of their own, ahead of what the user says with them.
  void Add(const std::string& role, const JsonObject& holder, const char* name) {
    if (const Json* text = holder.Find(name); text != nullptr && text->is_string()) {
      return messages_.push_back({{"role", role}, {"content", *text}});
    }
    Json message = {{"role", role}};
    std::vector<std::string> texts;
    std::string reasoning;
    const std::vector<JsonObject> blocks = holder.Objects(name);
    for (const JsonObject& block : blocks) {
      const std::string type = block.Get<std::string>("type");
      if (type == "thinking") {
        reasoning += block.Get<std::string>("thinking");
      } else if (type == "tool_use") {
        message["tool_calls"].push_back(ReadToolUse(block));
      } else if (type == "tool_result") {
        messages_.push_back(ReadToolResult(block));
      } else if (type == "tool_addition" || type == "tool_removal") {
        ChangeTools(block);
      } else if (type == "compaction") {
        if (auto summary = block.Find<std::string>("content")) texts.push_back(std::move(*summary));
        for (const JsonObject& change : block.Objects("tool_changes")) ChangeTools(change);
      } else if (!IsForAnthropicAlone(type)) {
        texts.push_back(parts_.Text(block));
      }
    }
    // Claude Code's changes with each request, and would keep any prefix from being cached.
    const auto is_header = [](const std::string& text) { return text.starts_with("x-anthropic-billing-header"); };
    if (role == "system") std::erase_if(texts, is_header);
    if (texts.empty() && (role == "system" || (role == "user" && !blocks.empty()))) return;
    message["content"] = role == "assistant" ? fmt::format("{}", fmt::join(texts, "")) : JoinLines(texts);
    if (!reasoning.empty()) message["reasoning"] = reasoning;
    messages_.push_back(std::move(message));
  }

  // A conversation that began there may hold these. They are encrypted, or belong to tools that Anthropic has run.
  static bool IsForAnthropicAlone(std::string_view type) {
    return type.ends_with("_tool_result") ||
           IsOneOf(type, {"redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback"});
  }

  static Json ReadToolUse(const JsonObject& block) {
    return {
        {"id", block.Get<std::string>("id")},
        {"type", "function"},
        {"function", {{"name", block.Get<std::string>("name")}, {"arguments", block.json().value("input", Json())}}}};
  }

  Json ReadToolResult(const JsonObject& result) const {
    Json message = {{"role", "tool"}, {"tool_call_id", result.Get<std::string>("tool_use_id")}};
    std::vector<std::string> texts;
    Json references = Json::array();
    if (const Json* text = result.Find("content"); text != nullptr && text->is_string()) {
      texts.push_back(*text);
    } else {
      for (const JsonObject& block : result.Objects("content")) {
        if (block.Get<std::string>("type") == "tool_reference") {
          references.push_back({{"type", "tool_reference"}, {"name", block.Get<std::string>("tool_name")}});
        } else {
          texts.push_back(parts_.Text(block));
        }
      }
    }
    if (!references.empty() && !texts.empty()) references.push_back({{"type", "text"}, {"text", JoinLines(texts)}});
    message["content"] = references.empty() ? Json(JoinLines(texts)) : std::move(references);
    return message;
  }

  void Offer(Json function) {
    const auto [place, is_new] = places_.try_emplace(function["name"], functions_.size());
    (is_new ? functions_.emplace_back() : functions_[place->second]) = std::move(function);
  }

  void ChangeTools(const JsonObject& change) {
    const JsonObject tool(change.Require("tool"), change.Path("tool"));
    const std::string type = tool.Get<std::string>("type");
    if (type == "tool_definition")
      return Offer(ReadTool(JsonObject(tool.Require("definition"), tool.Path("definition"))));
    const auto place = type == "tool_reference" ? places_.find(tool.Get<std::string>("name")) : places_.end();
    if (place == places_.end()) return;
    Json& function = functions_[place->second];
    Json& withdrawn = withdrawn_[place->first];
    if (change.Get<std::string>("type") == "tool_removal") {
      if (!function.is_null()) withdrawn = std::exchange(function, nullptr);
      return;
    }
    if (function.is_null()) function = std::exchange(withdrawn, nullptr);
    function.erase("defer_loading");
  }

  const ContentParts& parts_;
  Json messages_ = Json::array();
  std::vector<Json> functions_;  // Null where one is withdrawn.
  std::map<std::string, size_t> places_;
  std::map<std::string, Json> withdrawn_;
  std::optional<std::string> effort_;
};

void TranslateToolChoice(const JsonObject& request, Json& chat) {
  const std::optional<JsonObject> choice = request.Find<JsonObject>("tool_choice");
  if (!choice) return;
  const std::string type = choice->RequireOneOf("type", {"auto", "any", "tool", "none"});
  chat["tool_choice"] = type == "any" ? "required" : type;
  if (type == "tool") chat["tool_choice"] = {{"function", {{"name", choice->Get<std::string>("name")}}}};
  chat["parallel_tool_calls"] = !choice->Find<bool>("disable_parallel_tool_use").value_or(false);
}

// Left to itself, GLM's template drops the reasoning of earlier turns, which voids the cached prefix at each new one.
void AddContextManagement(const JsonObject& request, Json& chat) {
  const std::optional<JsonObject> management = request.Find<JsonObject>("context_management");
  const std::optional<JsonObject> given = request.Find<JsonObject>("chat_template_kwargs");
  if (!management || (given && given->Find("clear_thinking") != nullptr)) return;
  for (const JsonObject& edit : management->Objects("edits")) {
    const Json keep = edit.json().value("keep", Json());
    const bool keeps_all = keep == "all" || (keep.is_object() && keep.value("type", Json()) == "all");
    if (keeps_all && edit.Get<std::string>("type").starts_with("clear_thinking")) {
      chat["chat_template_kwargs"]["clear_thinking"] = false;
    }
  }
}

void AddThinking(const JsonObject& request, Json& chat) {
  const std::optional<JsonObject> thinking = request.Find<JsonObject>("thinking");
  if (!thinking) return;
  const bool enabled =
      thinking->RequireOneOf("type", {"enabled", "adaptive", "between_tools", "disabled"}) != "disabled";
  const std::optional<JsonObject> given = request.Find<JsonObject>("chat_template_kwargs");
  if (given && (given->Find("thinking") != nullptr || given->Find("enable_thinking") != nullptr)) return;
  chat["chat_template_kwargs"]["enable_thinking"] = enabled;
}

void AddOutputConfig(const JsonObject& request, Json& chat) {
  std::optional<JsonObject> format = request.Find<JsonObject>("output_format");  // Its place while it was in beta.
  if (const std::optional<JsonObject> config = request.Find<JsonObject>("output_config")) {
    if (const auto effort = ReadEffort(*config)) chat["reasoning_effort"] = *effort;
    if (config->Find("format") != nullptr) format = config->Find<JsonObject>("format");
  }
  if (!format) return;
  format->RequireOneOf("type", {"json_schema"});
  chat["response_format"] = {{"type", "json_schema"}, {"json_schema", {{"schema", format->Require("schema")}}}};
}

}  // namespace

Json MessagesToChat(const JsonObject& request, const ContentParts& parts) {
  request.Refuse({{"compaction"}, {"container"}, {"mcp_servers", "[]"}});
  Json chat = CopySharedFields(request);
  AddOutputConfig(request, chat);
  Conversation(request, parts).MoveTo(chat);
  if (const Json& messages = chat["messages"];
      !messages.empty() && messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls")) {
    chat["add_generation_prompt"] = false;
    chat["continue_final_message"] = true;
  }
  if (const Json* limit = request.Find("max_tokens")) chat["max_tokens"] = *limit;
  if (const Json* stops = request.Find("stop_sequences")) chat["stop"] = *stops;
  TranslateToolChoice(request, chat);
  AddContextManagement(request, chat);
  AddThinking(request, chat);
  return chat;
}

}  // namespace winnow
