#include "server/generation/structured_output.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>
#include <vector>

namespace winnow {
namespace {

Structure ReadJson(const Json& given, const std::string& field) {
  const Json schema = given.is_string() ? ParseJsonObject(given.get_ref<const std::string&>(), field) : given;
  if (!schema.is_object()) throw WrongValue(field, "a JSON schema", schema);
  const Schema normal = ReadSchema(schema, field, Strictness::kStrict);
  return JsonValue(normal, normal);
}

Structure AnyObject() { return ReadJson({{"type", "object"}}, ""); }

void NormalizeSchemas(Structure& structure, const std::string& field) {
  if (!structure.is_structured()) return;
  if (structure.contains("json_schema") && structure["json_schema"].is_object() &&
      structure.value("style", Json("json")) == "json") {
    structure["json_schema"] = ReadJson(structure["json_schema"], field)["json_schema"];
  } else if (!structure.contains("json_schema")) {
    for (Structure& part : structure) NormalizeSchemas(part, field);
  }
}

Structure ReadChoices(const Json& choices, const std::string& field) {
  if (!choices.is_array() || choices.empty() || !std::ranges::all_of(choices, &Json::is_string)) {
    throw WrongValue(field, "a list of one or more strings", choices);
  }
  Structure any = {{"type", "or"}};
  for (const Json& choice : choices) any["elements"].push_back({{"type", "const_string"}, {"value", choice}});
  return any;
}

// The older form has `structures` and `triggers` in place of a `format`.
Structure ReadStructuralTag(const JsonObject& tag) {
  if (tag.Find("structures") == nullptr) {
    Structure format = tag.Require("format");
    NormalizeSchemas(format, tag.Path("format"));
    return format;
  }
  Structure text = {{"type", "triggered_tags"}, {"triggers", tag.Require("triggers")}, {"tags", Json::array()}};
  for (const JsonObject& each : tag.Objects("structures")) {
    text["tags"].push_back({{"type", "tag"},
                            {"begin", each.Get<std::string>("begin")},
                            {"content", ReadJson(each.Require("schema"), each.Path("schema"))},
                            {"end", each.Get<std::string>("end")}});
  }
  return text;
}

class Formats {
 public:
  void ReadResponseFormat(const JsonObject& format) {
    const std::string type = format.RequireOneOf("type", {"text", "json_object", "json_schema", "structural_tag"});
    if (type == "json_object") Add("response_format", AnyObject());
    if (type == "structural_tag") Add("response_format", ReadStructuralTag(format), /*may_hold_calls=*/true);
    if (type == "json_schema") {
      const JsonObject named(format.Require("json_schema"), format.Path("json_schema"));
      Add("response_format", ReadJson(named.Require("schema"), named.Path("schema")));
    }
  }

  // Those of vLLM's fields whose names start with `prefix`.
  void ReadKinds(const JsonObject& fields, const std::string& prefix) {
    const auto read = [&](const char* kind, auto structure_of) {
      const std::string name = prefix + kind;
      if (fields.Find(name) != nullptr) Add(fields.Path(name), structure_of(name));
    };
    read("json", [&](const auto& name) { return ReadJson(fields.Require(name), fields.Path(name)); });
    read("choice", [&](const auto& name) { return ReadChoices(fields.Require(name), fields.Path(name)); });
    read("regex",
         [&](const auto& name) { return Json{{"type", "regex"}, {"pattern", fields.Get<std::string>(name)}}; });
    read("grammar",
         [&](const auto& name) { return Json{{"type", "grammar"}, {"grammar", fields.Get<std::string>(name)}}; });
    if (fields.Find<bool>(prefix + "json_object").value_or(false)) {
      Add(fields.Path(prefix + "json_object"), AnyObject());
    }
    if (const auto text = fields.Find<std::string>("structural_tag")) {
      const std::string field = fields.Path("structural_tag");
      const Json tag = ParseJsonObject(*text, field);
      Add(field, ReadStructuralTag(JsonObject(tag, field)), /*may_hold_calls=*/true);
    }
  }

  std::optional<AnswerFormat> Take() { return std::move(format_); }

 private:
  void Add(const std::string& field, Structure structure, bool may_hold_calls = false) {
    if (format_) throw FieldError(field, "{} and {} cannot both be given", field, format_->field);
    format_ = {field, std::make_shared<const Structure>(std::move(structure)), may_hold_calls};
  }

  std::optional<AnswerFormat> format_;
};

}  // namespace

std::optional<AnswerFormat> ReadAnswerFormat(const JsonObject& fields) {
  Formats formats;
  if (const auto format = fields.Find<JsonObject>("response_format")) formats.ReadResponseFormat(*format);
  if (const auto outputs = fields.Find<JsonObject>("structured_outputs")) {
    outputs->Refuse({{"whitespace_pattern"}, {"disable_any_whitespace", "false"}});
    formats.ReadKinds(*outputs, "");
  }
  formats.ReadKinds(fields, "guided_");
  return formats.Take();
}

Schema ReadSchema(const Json& schema, const std::string& field, Strictness strictness, bool as_arguments) try {
  if (DumpJson(schema).size() > kMaxGrammarBytes) throw Error("makes a grammar of over {} bytes", kMaxGrammarBytes);
  return Normalize(schema, strictness, as_arguments);
} catch (const Error& error) {
  throw FieldError(field, "{} {}", field, error.what());
}

PendingGrammar CompileGrammar(const Structure& structure, const std::string& field, const ServedModel& model) {
  const grammar::Compiler& compiler = model.RequireGrammars(field);
  const std::string source = DumpJson({{"type", "structural_tag"}, {"format", structure}});
  if (source.size() > kMaxGrammarBytes) {
    throw FieldError(field, "{} makes a grammar of over {} bytes", field, kMaxGrammarBytes);
  }
  return {compiler.Compile(source), field};
}

}  // namespace winnow
