#include "server/responses_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>
#include <vector>

#include "server/chat_request.h"

namespace winnow {
namespace {

std::string FunctionName(const std::optional<std::string>& space, const std::string& name) {
  return space ? fmt::format("{}__{}", *space, name) : name;
}

// A string, or a list of parts that each hold one.
std::string ReadText(const Fields& item, const char* name) {
  if (const Json* value = item.Find(name); value != nullptr && value->is_string()) return value->get<std::string>();
  std::vector<std::string> texts;
  for (const Fields& part : item.Objects(name)) {
    const std::string type =
        part.RequireOneOf("type", {"input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"});
    texts.push_back(part.RequireString(type == "refusal" ? "refusal" : "text"));
  }
  return JoinLines(texts);
}

// The reasoning, text and calls of one turn are separate items, and one message to a template.
class Transcript {
 public:
  void Add(const std::string& role, const std::string& text) {
    if (role == "assistant") return Append("content", text);
    messages_.push_back({{"role", role}, {"content", text}});
  }

  void Add(const Fields& item) {
    const std::string type = item.OneOf("type", {"message", "reasoning", "function_call", "function_call_output",
                                                 "custom_tool_call", "custom_tool_call_output"})
                                 .value_or("message");
    if (type == "message") {
      Add(item.RequireOneOf("role", {"user", "assistant", "system", "developer"}), ReadText(item, "content"));
    } else if (type == "reasoning") {
      const std::string text = ReadText(item, "content");
      Append("reasoning", text.empty() ? ReadText(item, "summary") : text);
    } else if (type == "function_call") {
      const std::string text = item.String("arguments").value_or("");
      AddCall(item, text.empty() ? Json::object() : ParseJsonObject(text, item.Path("arguments")));
    } else if (type == "custom_tool_call") {
      AddCall(item, {{kCustomInput, item.RequireString("input")}});
    } else {
      messages_.push_back(
          {{"role", "tool"}, {"tool_call_id", item.RequireString("call_id")}, {"content", ReadText(item, "output")}});
    }
  }

  Json Take() { return std::move(messages_); }

 private:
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

  void AddCall(const Fields& item, const Json& arguments) {
    const std::string name = FunctionName(item.String("namespace"), item.RequireString("name"));
    Turn()["tool_calls"].push_back({{"id", item.RequireString("call_id")},
                                    {"type", "function"},
                                    {"function", {{"name", name}, {"arguments", arguments}}}});
  }

  Json messages_ = Json::array();
};

Json ReadInput(const Fields& request) {
  Transcript transcript;
  if (const auto instructions = request.String("instructions")) transcript.Add("system", *instructions);
  if (request.Require("input").is_string()) {
    transcript.Add("user", request.RequireString("input"));
  } else {
    for (const Fields& item : request.Objects("input")) transcript.Add(item);
  }
  return transcript.Take();
}

// The model is shown a custom tool's grammar, but not held to it.
Json CustomParameters(const Fields& tool) {
  Json input = {{"type", "string"}};
  if (const auto format = tool.Object("format"); format && format->String("type") == "grammar") {
    input["description"] = fmt::format("Text in this grammar:\n{}", format->RequireString("definition"));
  }
  return {{"type", "object"}, {"properties", {{kCustomInput, input}}}, {"required", Json::array({kCustomInput})}};
}

std::string ReadNamespace(const Fields& tool) {
  constexpr size_t kMaxBytes = 256;  // Each of its tools gets a copy.
  std::string name = tool.RequireString("name");
  if (name.size() > kMaxBytes) throw WrongValue(tool.Path("name"), fmt::format("at most {} bytes", kMaxBytes), name);
  return name;
}

// Tools that OpenAI would run itself are left out. Agents declare them whatever the server.
void AddTools(const Fields& holder, const std::optional<std::string>& space, ResponsesTools& tools, Json& chat) {
  for (const Fields& tool : holder.Objects("tools")) {
    const std::string type = tool.RequireString("type");
    if (type == "namespace") AddTools(tool, ReadNamespace(tool), tools, chat);
    if (type != "function" && type != "custom") continue;

    const ResponsesTool declared{tool.RequireString("name"), space, type == "custom"};
    const std::string name = FunctionName(space, declared.name);
    tools[name] = declared;
    Json function = {{"name", name}};
    if (const auto description = tool.String("description")) function["description"] = *description;
    if (const auto parameters = tool.Object("parameters")) function["parameters"] = parameters->json();
    if (declared.custom) function["parameters"] = CustomParameters(tool);
    if (tool.Bool("strict").value_or(false)) function["strict"] = true;
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
  }
}

void AddToolChoice(const Fields& request, Json& chat) {
  if (const auto parallel = request.Bool("parallel_tool_calls")) chat["parallel_tool_calls"] = *parallel;
  const Json* choice = request.Find("tool_choice");
  if (choice == nullptr) return;
  chat["tool_choice"] = *choice;
  if (!choice->is_object()) return;
  const Fields named(*choice, "tool_choice");
  named.RequireOneOf("type", {"function", "custom"});
  chat["tool_choice"] = {
      {"function", {{"name", FunctionName(named.String("namespace"), named.RequireString("name"))}}}};
}

void AddFormat(const Fields& text, Json& chat) {
  const std::optional<Fields> format = text.Object("format");
  if (!format) return;
  const std::string type = format->RequireOneOf("type", {"text", "json_object", "json_schema"});
  chat["response_format"] = {{"type", type}};
  if (type == "json_schema") chat["response_format"]["json_schema"]["schema"] = format->Require("schema");
}

void RefuseUnsupported(const Fields& request) {
  request.Refuse({{"background", "false"}, {"conversation"}, {"prompt"}, {"top_logprobs", "0"}});
  const Json* included = request.Find("include");
  if (included != nullptr && std::ranges::count(*included, Json("message.output_text.logprobs")) > 0) {
    throw FieldError("include", "include cannot ask for logprobs, which /v1/chat/completions has");
  }
}

}  // namespace

Json ResponsesToChat(const Fields& request, ResponsesTools& tools) {
  RefuseUnsupported(request);
  Json chat = CopySharedFields(request);
  chat["messages"] = ReadInput(request);
  if (const auto limit = request.Int("max_output_tokens", 1)) chat["max_tokens"] = *limit;
  if (request.OneOf("truncation", {"auto", "disabled"}) == "auto") chat["truncate_prompt_tokens"] = -1;
  if (const auto reasoning = request.Object("reasoning")) {
    if (const auto effort = reasoning->String("effort")) chat["reasoning_effort"] = *effort;
  }
  if (const auto text = request.Object("text")) AddFormat(*text, chat);
  AddTools(request, std::nullopt, tools, chat);
  AddToolChoice(request, chat);
  return chat;
}

}  // namespace winnow
