#include "server/openai/responses_request.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "server/chat/chat_request.h"

namespace winnow {
namespace {

std::string FunctionName(const std::optional<std::string>& space, const std::string& name) {
  return space ? fmt::format("{}__{}", *space, name) : name;
}

// The model is shown a custom tool's grammar, but not held to it.
Json CustomParameters(const JsonObject& tool) {
  Json input = {{"type", "string"}};
  if (const auto format = tool.Find<JsonObject>("format"); format && format->Find<std::string>("type") == "grammar") {
    input["description"] = fmt::format("Text in this grammar:\n{}", format->Get<std::string>("definition"));
  }
  return {{"type", "object"}, {"properties", {{kCustomInput, input}}}, {"required", Json::array({kCustomInput})}};
}

std::string ReadNamespace(const JsonObject& tool) {
  constexpr size_t kMaxBytes = 256;  // Each of its tools gets a copy.
  std::string name = tool.Get<std::string>("name");
  if (name.size() > kMaxBytes) throw WrongValue(tool.Path("name"), fmt::format("at most {} bytes", kMaxBytes), name);
  return name;
}

// Tools that OpenAI would run itself are left out. Agents declare them whatever the server. Returns the others' names.
std::vector<std::string> AddTools(const JsonObject& holder, const std::optional<std::string>& space,
                                  ResponsesTools& tools, Json& chat) {
  using enum ResponsesTool::Kind;
  std::vector<std::string> names;
  for (const JsonObject& tool : holder.Objects("tools")) {
    const std::string type = tool.Get<std::string>("type");
    if (type == "namespace")
      std::ranges::move(AddTools(tool, ReadNamespace(tool), tools, chat), std::back_inserter(names));
    const bool searches = type == "tool_search" && tool.Find<std::string>("execution") == "client";
    if (type != "function" && type != "custom" && !searches) continue;

    const ResponsesTool declared{searches ? type : tool.Get<std::string>("name"), space,
                                 searches           ? kSearch
                                 : type == "custom" ? kCustom
                                                    : kFunction};
    const std::string& name = names.emplace_back(FunctionName(space, declared.name));
    if (!tools.emplace(name, declared).second) continue;
    Json function = {{"name", name}};
    if (const auto description = tool.Find<std::string>("description")) function["description"] = *description;
    if (const auto parameters = tool.Find<JsonObject>("parameters")) function["parameters"] = parameters->json();
    if (declared.kind == kCustom) function["parameters"] = CustomParameters(tool);
    if (tool.Find<bool>("strict").value_or(false)) function["strict"] = true;
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return names;
}

void AddFormat(const JsonObject& text, Json& chat) {
  const std::optional<JsonObject> format = text.Find<JsonObject>("format");
  if (!format) return;
  const std::string type = format->RequireOneOf("type", {"text", "json_object", "json_schema"});
  chat["response_format"] = {{"type", type}};
  if (type == "json_schema") chat["response_format"]["json_schema"]["schema"] = format->Require("schema");
}

// Of the request, or of an item that updates them.
void AddSettings(const JsonObject& holder, Json& chat) {
  if (const auto reasoning = holder.Find<JsonObject>("reasoning")) {
    if (const auto effort = reasoning->Find<std::string>("effort")) chat["reasoning_effort"] = *effort;
  }
  if (const auto text = holder.Find<JsonObject>("text")) AddFormat(*text, chat);
}

// Makes a chat request's messages of the items. The reasoning, text and calls of one turn are separate items, and one
// message to a template. Some items also bring tools or settings.
class Transcript {
 public:
  Transcript(const ContentParts& parts, ResponsesTools& tools, Json& chat)
      : parts_(parts), tools_(tools), chat_(chat) {}

  void Add(const std::string& role, const std::string& text) {
    if (role == "assistant") return Append("content", text);
    messages_.push_back({{"role", role}, {"content", text}});
  }

  void Add(const JsonObject& item) {
    const std::string type = item.Find<std::string>("type").value_or("message");
    if (type == "message") {
      Add(item.RequireOneOf("role", {"user", "assistant", "system", "developer"}), parts_.Text(item, "content"));
    } else if (type == "agent_message") {
      Add("user", parts_.Text(item, "content"));
    } else if (type == "reasoning") {
      const std::string text = parts_.Text(item, "content");
      Append("reasoning", text.empty() ? parts_.Text(item, "summary") : text);
    } else if (type == "additional_tools" || type == "tool_search_output") {
      const std::vector<std::string> names = AddTools(item, std::nullopt, tools_, chat_);
      if (item.Find("call_id") != nullptr) AddResult(item, fmt::format("Tools found: {}", fmt::join(names, ", ")));
    } else if (type == "configuration_update") {
      AddSettings(item, chat_);
    } else if (type == "current_time_reminder") {
      Add("system", "The time is " + item.Get<std::string>("current_time"));
    } else if (type == "compaction" || type == "compaction_summary" || type == "context_compaction") {
      if (item.Find("encrypted_content") != nullptr) Add("system", "[The earlier conversation was left out.]");
    } else if (IsOpenAisOwn(item, type)) {
      return;
    } else if (type.ends_with("_call")) {
      AddCall(item, type);
    } else if (type.ends_with("_call_output")) {
      AddResult(item, OutputText(item, type));
    } else {
      // Among them is item_reference. To pass over one would lose a part of the conversation.
      throw FieldError(item.Path("type"),
                       "{} is \"{:.100}\", which is not supported. Nothing is stored, so send each item whole",
                       item.Path("type"), type);
    }
  }

  Json Take() { return std::move(messages_); }

 private:
  // The work of tools that OpenAI has run. What the model made of it is in the messages that follow.
  static bool IsOpenAisOwn(const JsonObject& item, std::string_view type) {
    constexpr std::string_view kKinds[] = {"web_search_", "file_search_", "image_generation_", "code_interpreter_",
                                           "mcp_",        "program",      "reasoning_deadline"};
    return std::ranges::any_of(kKinds, [&](std::string_view kind) { return type.starts_with(kind); }) ||
           (type == "tool_search_call" && item.Find("call_id") == nullptr);
  }

  Json& Turn() {
    if (messages_.empty() || messages_.back()["role"] != "assistant") messages_.push_back({{"role", "assistant"}});
    return messages_.back();
  }

  void Append(const char* key, const std::string& text) {
    if (text.empty()) return;
    Json& whole = Turn()[key];
    if (whole.is_null()) {
      whole = text;
    } else {
      whole.get_ref<std::string&>() += '\n' + text;
    }
  }

  // A call to a tool of OpenAI's design, such as shell_call, becomes one to a function of that name.
  void AddCall(const JsonObject& item, const std::string& type) {
    const bool has_name = type == "function_call" || type == "custom_tool_call";
    const std::string name = has_name ? FunctionName(item.Find<std::string>("namespace"), item.Get<std::string>("name"))
                                      : type.substr(0, type.rfind('_'));
    Json arguments;
    for (const char* key : {"arguments", "action", "operation"}) {
      if (const Json* given = item.Find(key)) arguments = *given;
    }
    if (type == "custom_tool_call") arguments = {{kCustomInput, item.Get<std::string>("input")}};
    Turn()["tool_calls"].push_back({{"id", item.Get<std::string>("call_id")},
                                    {"type", "function"},
                                    {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
  }

  std::string OutputText(const JsonObject& item, std::string_view type) const {
    const Json* output = item.Find("output");
    if (output == nullptr) return item.Find<std::string>("status").value_or("");
    if (type == "computer_call_output") return parts_.Text(*item.Find<JsonObject>("output"));
    const bool has_parts =
        type.starts_with("function_") || type.starts_with("custom_") || type.starts_with("video_read");
    return has_parts || output->is_string() ? parts_.Text(item, "output") : DumpJson(*output);
  }

  void AddResult(const JsonObject& item, const std::string& text) {
    const std::optional<std::string> call = item.Find<std::string>(item.Find("call_id") != nullptr ? "call_id" : "id");
    messages_.push_back({{"role", "tool"}, {"tool_call_id", call.value_or("")}, {"content", text}});
  }

  const ContentParts& parts_;
  ResponsesTools& tools_;
  Json& chat_;
  Json messages_ = Json::array();
};

Json ReadInput(const JsonObject& request, Transcript transcript) {
  if (const auto instructions = request.Find<std::string>("instructions")) transcript.Add("system", *instructions);
  if (request.Require("input").is_string()) {
    transcript.Add("user", request.Get<std::string>("input"));
  } else {
    for (const JsonObject& item : request.Objects("input")) transcript.Add(item);
  }
  return transcript.Take();
}

void AddToolChoice(const JsonObject& request, Json& chat) {
  if (const auto parallel = request.Find<bool>("parallel_tool_calls")) chat["parallel_tool_calls"] = *parallel;
  const Json* choice = request.Find("tool_choice");
  if (choice == nullptr) return;
  chat["tool_choice"] = *choice;
  if (!choice->is_object()) return;
  const JsonObject named(*choice, "tool_choice");
  named.RequireOneOf("type", {"function", "custom"});
  chat["tool_choice"] = {
      {"function", {{"name", FunctionName(named.Find<std::string>("namespace"), named.Get<std::string>("name"))}}}};
}

void RefuseUnsupported(const JsonObject& request) {
  request.Refuse({{"background", "false"}, {"conversation"}, {"prompt"}, {"top_logprobs", "0"}});
  const Json* included = request.Find("include");
  if (included != nullptr && std::ranges::count(*included, Json("message.output_text.logprobs")) > 0) {
    throw FieldError("include", "include cannot ask for logprobs, which /v1/chat/completions has");
  }
}

}  // namespace

Json ResponsesToChat(const JsonObject& request, const ServedModel& model, ResponsesTools& tools) {
  RefuseUnsupported(request);
  Json chat = CopySharedFields(request);
  AddSettings(request, chat);
  AddTools(request, std::nullopt, tools, chat);
  Json messages = ReadInput(request, Transcript(model.RequirePrompter().parts(), tools, chat));
  chat["messages"] = std::move(messages);
  AddToolChoice(request, chat);
  const std::optional<int> limit = request.FindInt("max_output_tokens", 1);
  if (limit) chat["max_tokens"] = *limit;
  if (request.OneOf("truncation", {"auto", "disabled"}) == "auto") {
    const int context = model.info().max_model_len;
    chat["truncate_prompt_tokens"] = context - std::min(limit.value_or(1), context / 2);
  }
  return chat;
}

}  // namespace winnow
