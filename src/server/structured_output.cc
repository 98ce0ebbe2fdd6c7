#include "server/structured_output.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>
#include <vector>

#include "server/leash.h"

namespace winnow {
namespace {

// The time to compile grows with it, on one of the few threads that read requests.
constexpr size_t kMaxGrammarBytes = size_t{1} << 20;

bool HasType(const Json& schema, const char* type) {
  return schema.contains("type") && std::ranges::count(schema["type"], Json(type)) > 0;
}

// The first rule at the top of `schema` that XGrammar would pass over, or null.
const char* FindIgnoredRule(const Json& schema) {
  for (const char* keyword : {"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "contains"}) {
    if (schema.contains(keyword)) return keyword;
  }
  if (schema.value("uniqueItems", Json()) == true) return "uniqueItems";
  if (schema.contains("multipleOf") && HasType(schema, "number")) return "multipleOf for a number";
  if (schema.value("allOf", Json()).size() > 1) return "allOf with several schemas";
  if ((schema.contains("pattern") || schema.contains("format")) &&
      (schema.contains("minLength") || schema.contains("maxLength"))) {
    return "a length beside a pattern or format";
  }
  const Json reference = schema.value("$ref", Json("#"));
  if (!reference.is_string() || (reference != "#" && !reference.get<std::string>().starts_with("#/"))) {
    return "a $ref that is not a path within it";
  }
  return nullptr;
}

Structure ReadSchema(const Json& given, const std::string& field) {
  const Json schema = given.is_string() ? ParseJsonObject(given.get_ref<const std::string&>(), field) : given;
  if (!schema.is_object()) throw WrongValue(field, "a JSON schema", schema);
  RequireEnforceable(schema, field);
  return JsonValue(schema);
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
Structure ReadStructuralTag(const Fields& tag) {
  if (tag.Find("structures") == nullptr) return tag.Require("format");
  Structure text = {{"type", "triggered_tags"}, {"triggers", tag.Require("triggers")}, {"tags", Json::array()}};
  for (const Fields& each : tag.Objects("structures")) {
    text["tags"].push_back({{"type", "tag"},
                            {"begin", each.RequireString("begin")},
                            {"content", ReadSchema(each.Require("schema"), each.Path("schema"))},
                            {"end", each.RequireString("end")}});
  }
  return text;
}

class Formats {
 public:
  void ReadResponseFormat(const Fields& format) {
    const std::string type = format.RequireOneOf("type", {"text", "json_object", "json_schema", "structural_tag"});
    if (type == "json_object") Add("response_format", JsonValue({{"type", "object"}}));
    if (type == "structural_tag") Add("response_format", ReadStructuralTag(format), /*may_hold_calls=*/true);
    if (type == "json_schema") {
      const Fields named(format.Require("json_schema"), format.Path("json_schema"));
      Add("response_format", ReadSchema(named.Require("schema"), named.Path("schema")));
    }
  }

  // Those of vLLM's fields whose names start with `prefix`.
  void ReadKinds(const Fields& fields, const std::string& prefix) {
    const auto read = [&](const char* kind, auto structure_of) {
      const std::string name = prefix + kind;
      if (fields.Find(name) != nullptr) Add(fields.Path(name), structure_of(name));
    };
    read("json", [&](const auto& name) { return ReadSchema(fields.Require(name), fields.Path(name)); });
    read("choice", [&](const auto& name) { return ReadChoices(fields.Require(name), fields.Path(name)); });
    read("regex", [&](const auto& name) { return Json{{"type", "regex"}, {"pattern", fields.RequireString(name)}}; });
    read("grammar",
         [&](const auto& name) { return Json{{"type", "grammar"}, {"grammar", fields.RequireString(name)}}; });
    if (fields.Bool(prefix + "json_object").value_or(false)) {
      Add(fields.Path(prefix + "json_object"), JsonValue({{"type", "object"}}));
    }
    if (const auto text = fields.String("structural_tag")) {
      const std::string field = fields.Path("structural_tag");
      const Json tag = ParseJsonObject(*text, field);
      Add(field, ReadStructuralTag(Fields(tag, field)), /*may_hold_calls=*/true);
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

std::optional<AnswerFormat> ReadAnswerFormat(const Fields& fields) {
  Formats formats;
  if (const auto format = fields.Object("response_format")) formats.ReadResponseFormat(*format);
  if (const auto outputs = fields.Object("structured_outputs")) {
    outputs->Refuse({{"whitespace_pattern"}, {"disable_any_whitespace", "false"}});
    formats.ReadKinds(*outputs, "");
  }
  formats.ReadKinds(fields, "guided_");
  return formats.Take();
}

void RequireEnforceable(const Json& schema, const std::string& field) {
  if (schema.is_array()) {
    for (const Json& each : schema) RequireEnforceable(each, field);
  }
  if (!schema.is_object()) return;
  if (const char* rule = FindIgnoredRule(schema)) {
    throw FieldError(field, "{} has {}, which cannot be enforced while the answer is written", field, rule);
  }
  for (const char* keyword : {"items", "prefixItems", "additionalProperties", "unevaluatedItems",
                              "unevaluatedProperties", "propertyNames", "anyOf", "oneOf", "allOf"}) {
    if (schema.contains(keyword)) RequireEnforceable(schema[keyword], field);
  }
  for (const char* keyword : {"properties", "patternProperties", "$defs", "definitions"}) {
    if (!schema.contains(keyword)) continue;
    for (const Json& each : schema[keyword]) RequireEnforceable(each, field);
  }
}

Grammar CompileGrammar(const Structure& structure, const std::string& field, const ServedModel& model) {
  const GrammarCompiler& compiler = model.RequireGrammars(field);
  const std::string source = DumpJson({{"type", "structural_tag"}, {"format", structure}});
  if (source.size() > kMaxGrammarBytes) {
    throw FieldError(field, "{} makes a grammar of over {} bytes", field, kMaxGrammarBytes);
  }
  try {
    std::optional<Grammar> grammar;
    Leash().RunDeep(source.size(), [&] { grammar = compiler.Compile(source); });
    return *grammar;
  } catch (const Error& error) {
    throw FieldError(field, "{} cannot be made into a grammar: {}", field, error.what());
  }
}

}  // namespace winnow
