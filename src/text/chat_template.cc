#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

namespace winnow {
namespace {

using Json = nlohmann::ordered_json;

jinja::Value ToValue(const Json& json, int depth = 0) {
  if (depth > jinja::kMaxNesting)
    throw Error("the conversation's JSON is nested more than {} deep", jinja::kMaxNesting);
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return jinja::Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return jinja::Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(ToValue(item, depth + 1));
    return items;
  }
  if (json.is_object()) {
    jinja::Dict entries;
    for (const auto& [key, value] : json.items()) entries.emplace_back(key, ToValue(value, depth + 1));
    return entries;
  }
  return nullptr;
}

// Empty if `folder` has no tokenizer_config.json.
jinja::Dict ReadConfig(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "tokenizer_config.json";
  if (!std::filesystem::exists(path)) return {};
  // An ordered object copies its values as it grows, and a copy recurses.
  const auto bound_depth = [&](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    if (depth > jinja::kMaxNesting) throw Error("{} is nested more than {} deep", path.string(), jinja::kMaxNesting);
    return true;
  };
  Json config;
  try {
    config = Json::parse(ReadPythonJson(path), bound_depth);
  } catch (const Json::exception& error) {
    throw Error("{} is not valid JSON: {}", path.string(), error.what());
  }
  if (!config.is_object()) throw Error("{} is not a JSON object", path.string());
  return ToValue(config).AsDict();
}

// A config gives each token as a string, or as an object with its "content".
jinja::Dict SpecialTokens(const jinja::Dict& config) {
  jinja::Dict tokens;
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    const jinja::Value* token = jinja::Find(config, name);
    if (token != nullptr && token->Is(jinja::Type::kDict)) token = jinja::Find(token->AsDict(), "content");
    if (token != nullptr && token->Is(jinja::Type::kString)) tokens.emplace_back(name, *token);
  }
  return tokens;
}

// A config's "chat_template" is one source, which is the default, or a list of {"name", "template"}.
std::optional<std::string> FindSource(const jinja::Dict& config, std::string_view name) {
  const jinja::Value* templates = jinja::Find(config, "chat_template");
  if (templates == nullptr || !templates->IsTrue()) return std::nullopt;
  if (templates->Is(jinja::Type::kString))
    return name == "default" ? std::optional(templates->AsString()) : std::nullopt;
  for (const jinja::Value& entry : templates->AsList()) {
    if (jinja::GetItem(entry, "name") == name) return jinja::GetItem(entry, "template").AsString();
  }
  return std::nullopt;
}

// Says where any Error that `work` throws comes from.
template <typename Work>
auto WithOrigin(std::string_view origin, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error("{}: {}", origin, error.what());
  }
}

}  // namespace

struct ChatTemplate::Parts {
  jinja::Dict special_tokens;
  jinja::Block body;
  std::optional<jinja::Block> body_with_tools;
};

std::optional<ChatTemplate> ChatTemplate::Load(const std::filesystem::path& folder) {
  if (const auto path = folder / "chat_template.jinja"; std::filesystem::exists(path)) {
    return ChatTemplate(ReadTextFile(path), folder);
  }
  const jinja::Dict config = ReadConfig(folder);
  return WithOrigin("chat_template in tokenizer_config.json", [&]() -> std::optional<ChatTemplate> {
    const auto source = FindSource(config, "default");
    if (!source) return std::nullopt;
    Parts parts{SpecialTokens(config), jinja::Parse(*source)};
    if (const auto with_tools = FindSource(config, "tool_use")) parts.body_with_tools = jinja::Parse(*with_tools);
    return ChatTemplate(std::make_shared<Parts>(std::move(parts)));
  });
}

ChatTemplate::ChatTemplate(std::string_view source, const std::filesystem::path& folder) {
  Parts parts{SpecialTokens(ReadConfig(folder))};
  parts.body = WithOrigin("chat template", [&] { return jinja::Parse(source); });
  parts_ = std::make_shared<Parts>(std::move(parts));
}

std::string ChatTemplate::Render(const Json& messages, const Json& tools, bool add_generation_prompt,
                                 const Json& kwargs) const {
  WINNOW_CHECK(kwargs.is_null() || kwargs.is_object());
  const jinja::Dict conversation = {
      {"messages", ToValue(messages)}, {"tools", ToValue(tools)}, {"add_generation_prompt", add_generation_prompt}};
  jinja::Dict variables = parts_->special_tokens;
  variables.emplace_back("documents", nullptr);
  variables.insert(variables.end(), conversation.begin(), conversation.end());
  for (const auto& [name, value] : kwargs.items()) {
    if (jinja::Find(conversation, name) != nullptr) {
      throw FieldError("chat_template_kwargs", "'{}' is a field of the request, not of chat_template_kwargs", name);
    }
    variables.emplace_back(name, ToValue(value));
  }
  const auto& body_with_tools = parts_->body_with_tools;
  const jinja::Block& body = body_with_tools && !tools.is_null() ? *body_with_tools : parts_->body;
  const jinja::Limits limits{.steps = kSteps + kStepsPerMessage * std::ssize(messages), .text_bytes = kTextBytes};
  return WithOrigin("chat template", [&] { return jinja::Render(body, variables, limits); });
}

std::optional<std::string> ReadSpecialToken(const std::filesystem::path& folder, std::string_view name) {
  const jinja::Dict tokens = SpecialTokens(ReadConfig(folder));
  const jinja::Value* token = jinja::Find(tokens, name);
  return token != nullptr ? std::optional(token->AsString()) : std::nullopt;
}

}  // namespace winnow
