#include "server/chat_prompt.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <utility>
#include <vector>

namespace winnow {
namespace {

// Whether a template takes content as a list of parts. Others would fail on one, drop it, or print it as Python does.
bool ReadsParts(const ChatTemplate& chat_template) {
  const auto render = [&](const char* messages) {
    return chat_template.Render(Json::parse(messages), nullptr, true, nullptr);
  };
  try {
    return render(R"([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}])") ==
           render(R"([{"role": "user", "content": "Hello"}])");
  } catch (const Error&) {
    return false;
  }
}

// The `function` of a tool, or of a call to one.
Fields ReadFunction(const Fields& tool) {
  tool.OneOf("type", {"function"});
  Fields function(tool.Require("function"), tool.Path("function"));
  function.RequireString("name");
  return function;
}

Json ReadTools(const Fields& conversation) {
  Json tools;
  for (const Fields& tool : conversation.Objects("tools")) {
    ReadFunction(tool).Refuse({{"strict", "false"}});
    tools.push_back(tool.json());
  }
  return tools;
}

// Arguments travel as JSON text, and templates expect the object.
Json ReadToolCall(const Fields& call) {
  const Fields function = ReadFunction(call);
  const Json* given = function.Find("arguments");
  Json result = call.json();
  if (given != nullptr && given->is_object()) return result;
  const std::string text = function.String("arguments").value_or("");
  result["function"]["arguments"] = text.empty() ? Json::object() : ParseJsonObject(text, function.Path("arguments"));
  return result;
}

}  // namespace

ChatPrompter::ChatPrompter(ChatTemplate chat_template, const Json& default_kwargs)
    : template_(std::move(chat_template)),
      default_kwargs_(std::make_shared<const Json>(default_kwargs)),
      template_reads_parts_(ReadsParts(template_)) {}

std::string ChatPrompter::Render(const Fields& conversation) const {
  Json messages;
  for (const Fields& message : conversation.Objects("messages")) messages.push_back(ReadMessage(message));
  if (messages.empty()) throw FieldError("messages", "messages must hold at least one message");
  const Json tools = ReadTools(conversation);
  const bool add_generation_prompt = conversation.Bool("add_generation_prompt").value_or(true);
  const Json kwargs = ReadKwargs(conversation);
  try {
    return template_.Render(messages, tools, add_generation_prompt, kwargs);
  } catch (const FieldError&) {
    throw;
  } catch (const Error& error) {
    throw FieldError("messages", "The chat template failed on these messages: {}", error.what());
  }
}

Json ChatPrompter::ReadMessage(const Fields& message) const {
  message.Require("role");
  message.Refuse({{"function_call"}, {"audio"}});
  Json result = message.json();
  // Templates know no `developer`, and GLM's would drop the message.
  if (message.OneOf("role", {"system", "developer", "user", "assistant", "tool"}) == "developer") {
    result["role"] = "system";
  }
  result["content"] = ReadContent(message);
  for (const char* name : {"reasoning_content", "reasoning"}) {
    if (auto reasoning = message.String(name)) result["reasoning_content"] = std::move(*reasoning);
  }
  result.erase("tool_calls");
  for (const Fields& call : message.Objects("tool_calls")) result["tool_calls"].push_back(ReadToolCall(call));
  return result;
}

Json ChatPrompter::ReadContent(const Fields& message) const {
  const Json* content = message.Find("content");
  if (content == nullptr) return "";  // GLM's template would print "None".
  if (content->is_string()) return *content;
  if (!content->is_array()) throw WrongValue(message.Path("content"), "a string or a list of parts", *content);

  std::vector<std::string> texts;
  for (const Fields& part : message.Objects("content")) {
    part.Require("type");
    part.OneOf("type", {"text"});
    texts.push_back(part.RequireString("text"));
  }
  return template_reads_parts_ ? *content : Json(fmt::format("{}", fmt::join(texts, "\n")));
}

Json ChatPrompter::ReadKwargs(const Fields& conversation) const {
  Json kwargs = *default_kwargs_;
  if (const auto effort =
          conversation.OneOf("reasoning_effort", {"none", "minimal", "low", "medium", "high", "xhigh", "max"})) {
    kwargs["reasoning_effort"] = *effort;
    kwargs["enable_thinking"] = *effort != "none";
  }
  if (const auto given = conversation.Object("chat_template_kwargs")) {
    for (const auto& item : given->json().items()) {
      if (!item.value().is_null()) kwargs[item.key()] = item.value();
    }
  }
  return kwargs;
}

}  // namespace winnow
