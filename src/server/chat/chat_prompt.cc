#include "server/chat/chat_prompt.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "server/chat/plain_text.h"
#include "server/request_fields.h"
#include "text/jinja/strings.h"
#include "text/reply/parser.h"

namespace winnow {
namespace {

constexpr const char* kGreeting = R"([{"role": "user", "content": "Hello"}])";

// Empty if the template fails.
std::string Probe(const ChatTemplate& chat_template, const char* messages, const Json& kwargs = nullptr) {
  try {
    return chat_template.Render(Json::parse(messages), nullptr, true, kwargs);
  } catch (const Error&) {
    return "";
  }
}

// Learns how the model writes from how its template writes a turn of the model's.
ChatOptions Settle(ChatOptions options, const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  const std::string plain = Probe(chat_template, kGreeting);
  if (!options.content_as_parts) {  // A template that knows no parts fails, drops them, or prints them as Python does.
    options.content_as_parts =
        !plain.empty() &&
        plain == Probe(chat_template, R"([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}])");
  }
  const std::string turn = plain + Probe(chat_template, R"([
      {"role": "user", "content": "Hello"},
      {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [
          {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]}])");
  const auto shows = [&](std::string_view markup) { return turn.find(markup) != std::string::npos; };
  if (!options.parse_reasoning) options.parse_reasoning = shows("think>") || tokenizer.HasControlToken(kThinkClose);
  for (const CallFormat& format : {kGlmCalls, kDsmlCalls, kJsonCalls}) {
    const std::string_view argument = format.key_open.empty() ? R"("arguments")" : format.key_open;
    if (!options.call_format && shows(format.open) && shows(argument)) options.call_format = format;
  }
  return options;
}

// What the template writes in place of a part of this type. A vision model's writes a control token, and one that knows
// no parts prints them as Python does. Neither would tell the model anything.
std::string ProbeStandIn(const ChatTemplate& chat_template, const Tokenizer& tokenizer, std::string_view type) {
  const std::string messages = fmt::format(
      R"([{{"role": "user", "content": [{{"type": "text", "text": "[["}}, {{"type": "{}"}}, {{"type": "text", "text": "]]"}}]}}])",
      type);
  const std::string prompt = Probe(chat_template, messages.c_str());
  const size_t start = prompt.find("[[");
  const size_t end = prompt.find("]]", start);
  if (end == std::string::npos) return "";
  const std::string text(jinja::Strip(prompt.substr(start + 2, end - start - 2), jinja::Side::kBoth));
  return text.find('{') == std::string::npos && tokenizer.MarkAsText(text + ' ') == text + ' ' ? text : "";
}

// The `function` of a tool, or of a call to one.
JsonObject ReadFunction(const JsonObject& tool) {
  tool.OneOf("type", {"function"});
  JsonObject function(tool.Require("function"), tool.Path("function"));
  function.Get<std::string>("name");
  return function;
}

Json ReadTools(const JsonObject& conversation) {
  Json tools;
  for (const JsonObject& tool : conversation.Objects("tools")) {
    ReadFunction(tool);
    tools.push_back(tool.json());
  }
  return tools;
}

// Arguments travel as JSON text, and templates expect the object. A call that was cut off, or is no object, has none.
Json ReadToolCall(const JsonObject& call) {
  const Json* given = ReadFunction(call).Find("arguments");
  Json result = call.json();
  if (given != nullptr && given->is_object()) return result;
  const bool is_text = given != nullptr && given->is_string();
  result["function"]["arguments"] = ParseJsonObjectOrEmpty(is_text ? given->get_ref<const std::string&>() : "");
  return result;
}

// Prompts carry no ids, so a model matches results to calls by position. Clients send them as they finish.
void OrderToolResults(Json::array_t& messages) {
  const auto is_result = [](const Json& message) { return message["role"] == "tool"; };
  for (auto asked = messages.begin(); asked != messages.end(); ++asked) {
    if (!asked->contains("tool_calls")) continue;
    std::map<std::string, size_t> places;
    for (const Json& call : (*asked)["tool_calls"]) places.emplace(DumpJson(call.value("id", Json())), places.size());
    const auto place = [&](const Json& result) {
      const auto found = places.find(DumpJson(result.value("tool_call_id", Json())));
      return found == places.end() ? places.size() : found->second;
    };
    std::ranges::stable_sort(asked + 1, std::find_if_not(asked + 1, messages.end(), is_result), {}, place);
  }
}

// Where the prompt is cut to continue a message. Marked text never has two in a row.
constexpr std::string_view kCut = "\xFF\xFF";

void AppendCut(Json& message) {
  Json& content = message["content"];
  if (content.is_array() && content.empty()) content = "";
  (content.is_array() ? content.back()["text"] : content).get_ref<std::string&>() += kCut;
}

// vLLM's parsers obey either name, and a template only one.
void AddKwargs(const Json& given, Json& kwargs) {
  constexpr size_t kMaxKeys = 256;  // Each is compared with all before it.
  if (given.size() > kMaxKeys) {
    throw FieldError("chat_template_kwargs", "chat_template_kwargs may have at most {} keys, not {}", kMaxKeys,
                     given.size());
  }
  for (const auto& item : given.items()) {
    if (item.value().is_null()) continue;
    kwargs[item.key()] = item.value();
    if (item.key() == "thinking" || item.key() == "enable_thinking") {
      kwargs["thinking"] = item.value();
      kwargs["enable_thinking"] = item.value();
    }
  }
}

}  // namespace

ChatPrompter::ChatPrompter(ChatTemplate chat_template, const Tokenizer& tokenizer, const ChatOptions& options,
                           const Json& default_kwargs)
    : template_(std::move(chat_template)),
      tokenizer_(&tokenizer),
      options_(Settle(options, template_, tokenizer)),
      efforts_([this](const Json& kwargs) { return Probe(template_, kGreeting, kwargs); }),
      parts_([this](std::string_view type) { return ProbeStandIn(template_, *tokenizer_, type); }),
      default_kwargs_(std::make_shared<const Json>(default_kwargs)) {}

std::vector<int32_t> ChatPrompter::Encode(const JsonObject& conversation, size_t enough) const {
  return tokenizer_->EncodeMarked(Render(conversation), conversation.Find<bool>("add_special_tokens").value_or(false),
                                  enough);
}

std::string ChatPrompter::Render(const JsonObject& conversation) const {
  Json messages;
  for (const JsonObject& message : conversation.Objects("messages")) messages.push_back(ReadMessage(message));
  if (messages.empty()) throw FieldError("messages", "messages must hold at least one message");
  OrderToolResults(messages.get_ref<Json::array_t&>());
  Json tools = ReadTools(conversation);
  const Json* choice = conversation.Find("tool_choice");
  if (options_.exclude_tools_when_tool_choice_none && choice != nullptr && *choice == "none") tools = nullptr;
  if (!options_.trust_control_tokens) {
    for (Json& message : messages) MarkMessage(message);
    MarkAsText(*tokenizer_, tools);
  }
  const bool add_generation_prompt = conversation.Find<bool>("add_generation_prompt").value_or(true);
  const bool continues = conversation.Find<bool>("continue_final_message").value_or(false);
  if (continues && add_generation_prompt) {
    throw FieldError("continue_final_message", "continue_final_message needs add_generation_prompt to be false");
  }
  if (continues) AppendCut(messages.back());
  const Json kwargs = ReadKwargs(conversation);
  try {
    std::string prompt = template_.Render(messages, tools, add_generation_prompt, kwargs);
    if (!continues) return prompt;
    const size_t cut = prompt.rfind(kCut);
    if (cut == std::string::npos) throw Error("it leaves out the text that is to be continued");
    return prompt.substr(0, cut);
  } catch (const FieldError&) {
    throw;
  } catch (const Error& error) {
    throw FieldError("messages", "The chat template failed on these messages: {}", error.what());
  }
}

Json ChatPrompter::ReadMessage(const JsonObject& message) const {
  message.Refuse({{"function_call"}, {"audio"}});
  Json result = message.json();
  const std::string role = message.RequireOneOf("role", {"system", "developer", "user", "assistant", "tool"});
  // Templates know no `developer`, and GLM's would drop the message.
  if (role == "developer" && options_.tokenizer_mode != TokenizerMode::kDeepSeekV32) result["role"] = "system";
  ReadContent(message, result);
  for (const char* name : {"reasoning_content", "reasoning"}) {
    if (auto reasoning = message.Find<std::string>(name)) result["reasoning_content"] = std::move(*reasoning);
  }
  result.erase("tool_calls");
  for (const JsonObject& call : message.Objects("tool_calls")) result["tool_calls"].push_back(ReadToolCall(call));
  return result;
}

void ChatPrompter::ReadContent(const JsonObject& message, Json& result) const {
  const Json* content = message.Find("content");
  if (content == nullptr || content->is_string()) {  // For null, GLM's template would print "None".
    result["content"] = message.Find<std::string>("content").value_or("");
    return;
  }
  if (!content->is_array()) throw WrongValue(message.Path("content"), "a string or a list of parts", *content);

  std::vector<std::string> texts;
  std::vector<std::string> thoughts;
  Json parts = Json::array();
  for (const JsonObject& part : message.Objects("content")) {
    const std::string type = part.Get<std::string>("type");
    if (type == "thinking") thoughts.push_back(parts_.Text(part, "thinking"));
    if (type == "thinking" || type == "redacted_thinking") continue;
    // For a reference, GLM's template prints the tool's definition, which it has deferred. Others print its name.
    const bool is_reference = type == "tool_reference";
    texts.push_back(is_reference ? part.Get<std::string>("name") : parts_.Text(part));
    parts.push_back({{"type", is_reference ? type : "text"}, {"text", texts.back()}});
    if (is_reference) parts.back()["name"] = texts.back();
  }
  result["content"] = *options_.content_as_parts ? parts : Json(JoinLines(texts));
  if (!thoughts.empty()) result["reasoning_content"] = JoinLines(thoughts);
}

// Only the content of a system message is trusted.
void ChatPrompter::MarkMessage(Json& message) const {
  Json content = std::move(message["content"]);
  MarkAsText(*tokenizer_, message);
  if (message["role"] == "assistant") {
    const MarkupInContent markup{.opened_reasoning = !message.contains("reasoning_content"),
                                 .reasoning = !*options_.parse_reasoning && !message.contains("reasoning_content"),
                                 .calls = options_.call_format == CallFormat{} && !message.contains("tool_calls")};
    const auto mark = [&](Json& text) { text = MarkReplyAsText(*tokenizer_, text.get_ref<std::string&>(), markup); };
    for (Json& part : content) mark(part.is_string() ? part : part["text"]);  // A string iterates over itself.
  } else if (message["role"] == "user" || message["role"] == "tool") {
    MarkAsText(*tokenizer_, content);
  }
  message["content"] = std::move(content);
}

Json ChatPrompter::ReadKwargs(const JsonObject& conversation) const {
  Json kwargs;
  AddKwargs(*default_kwargs_, kwargs);
  if (const auto effort =
          conversation.OneOf("reasoning_effort", {"none", "minimal", "low", "medium", "high", "xhigh", "max"})) {
    AddKwargs({{"reasoning_effort", *effort}, {"enable_thinking", *effort != "none"}}, kwargs);
  }
  if (const auto given = conversation.Find<JsonObject>("chat_template_kwargs")) AddKwargs(given->json(), kwargs);
  efforts_.Fit(kwargs);
  return kwargs;
}

}  // namespace winnow
