#include "text/reply/tools.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/cancellation.h"
#include "base/error.h"
#include "text/jinja/strings.h"

namespace winnow {
namespace {

using Json = nlohmann::ordered_json;

// For one parameter. It bounds the work on references that fan out.
constexpr size_t kMaxAlternatives = 256;

// Null if absent.
const Json& Member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

// Follows references within one schema. Each parameter may refer to all the rest, and the library finds a key by
// comparing them one by one, so the work is counted in keys and elements.
class Walk {
 public:
  Walk(const Json& root, int64_t& budget) : root_(root), budget_(budget) {}

  // `schema`, and all that it refers to or combines.
  std::vector<const Json*> Alternatives(const Json& schema) {
    std::vector<const Json*> found = {&schema};
    for (size_t i = 0; i < found.size() && found.size() < kMaxAlternatives; ++i) {
      const Json* target = Follow(Member(*found[i], "$ref"));
      if (target != nullptr && std::ranges::count(found, target) == 0) found.push_back(target);
      for (const char* key : {"anyOf", "oneOf", "allOf"}) {
        for (const Json& alternative : Member(*found[i], key)) found.push_back(&alternative);
      }
    }
    for (const Json* each : found) {
      Spend(1 + each->size());
      for (const Json& member : *each) Spend(member.size());
    }
    return found;
  }

 private:
  const Json* Follow(const Json& reference) {
    if (!reference.is_string()) return nullptr;
    const auto& path = reference.get_ref<const std::string&>();
    Spend(path.size());
    const auto [known, is_new] = targets_.try_emplace(path);
    if (is_new && path.starts_with('#')) known->second = Resolve(path.substr(1));
    return known->second;
  }

  // Null unless it points to something.
  const Json* Resolve(const std::string& pointer) try {
    const Json* place = &root_;
    for (size_t start = 0, end = 0; start < pointer.size(); start = end) {
      end = std::min(pointer.find('/', start + 1), pointer.size());
      Spend(place->size());
      place = &place->at(Json::json_pointer(pointer.substr(start, end - start)));
    }
    return place;
  } catch (const Json::exception&) {
    return nullptr;
  }

  void Spend(size_t work) {
    CancellationScope::Check();
    budget_ -= static_cast<int64_t>(work);
    if (budget_ < 0) throw Error("following their references takes too long");
  }

  const Json& root_;
  int64_t& budget_;
  std::map<std::string_view, const Json*> targets_;
};

void AddType(std::string_view name, ValueTypes& types) {
  types.null |= name == "null";
  types.integer |= name == "integer";
  types.number |= name == "number";
  types.boolean |= name == "boolean";
  types.object |= name == "object";
  types.array |= name == "array";
  types.string |= name == "string";
}

// Iterating over null gives nothing, and over another scalar gives itself.
void AddTypes(const Json& schema, ValueTypes& types) {
  for (const Json& name : Member(schema, "type")) {
    if (name.is_string()) AddType(name.get_ref<const std::string&>(), types);
  }
  for (const Json& value : Member(schema, "enum")) AddType(value.type_name(), types);
  if (schema.contains("const")) AddType(Member(schema, "const").type_name(), types);
}

// `json` must be valid, and have no space around it.
bool HasType(std::string_view json, ValueTypes types) {
  switch (json.front()) {
    case 'n':
      return types.null;
    case 't':
    case 'f':
      return types.boolean;
    case '{':
      return types.object;
    case '[':
      return types.array;
    case '"':
      return false;  // Strings are written without quotes, so these belong to the text.
    default:
      return types.number || (types.integer && json.find_first_of(".eE") == std::string_view::npos);
  }
}

// Near misses that can mean only one thing where a string is ruled out: Python's constants, and leading zeros.
std::string_view Respell(std::string_view text, ValueTypes types) {
  const bool numeric = types.integer || types.number;
  if (types.boolean && (text == "True" || (text == "1" && !numeric))) return "true";
  if (types.boolean && (text == "False" || (text == "0" && !numeric))) return "false";
  if (types.null && text == "None") return "null";
  if (numeric && text.find_first_not_of("0123456789") == std::string_view::npos) {
    while (text.size() > 1 && text.front() == '0') text.remove_prefix(1);
  }
  return text;
}

}  // namespace

// The library would also pass over a byte order mark, and stop at a zero byte.
bool IsJson(std::string_view text) {
  return !text.starts_with('\xEF') && text.find('\0') == std::string_view::npos && Json::accept(text);
}

bool IsIdentifier(std::string_view text) {
  constexpr size_t kMaxBytes = 256;
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; };
  const auto is_inner = [&](char c) { return is_letter(c) || (c >= '-' && c <= ':'); };  // Digits, and - . / :
  return !text.empty() && text.size() <= kMaxBytes && is_letter(text.front()) && std::ranges::all_of(text, is_inner);
}

void Tools::Add(const std::string& name, const Json* parameters, bool enforced) {
  constexpr size_t kEntryBytes = 128;
  Parameters& declared = tools_[name];
  bytes_ += kEntryBytes + name.size();
  if (parameters == nullptr) return;
  Walk walk(*parameters, budget_);
  const auto add = [&](const Json& parameter, ValueTypes& types) {
    types.enforced = enforced;
    for (const Json* schema : walk.Alternatives(parameter)) AddTypes(*schema, types);
  };
  for (const Json* object : walk.Alternatives(*parameters)) {
    for (const auto& property : Member(*object, "properties").items()) {
      add(property.value(), declared.named[property.key()]);
      bytes_ += kEntryBytes + property.key().size();
    }
    add(Member(*object, "additionalProperties"), declared.others);
  }
}

bool Tools::HasParameter(std::string_view name, std::string_view parameter) const {
  const auto tool = tools_.find(name);
  return tool != tools_.end() && tool->second.named.contains(parameter);
}

bool Tools::MayBegin(std::string_view name) const {
  const auto next = tools_.lower_bound(name);
  return name.empty() || IsIdentifier(name) || (next != tools_.end() && next->first.starts_with(name));
}

size_t Tools::SplitNameAndParameter(std::string_view text) const {
  size_t found = 0;
  for (size_t size = 1; size < text.size(); ++size) {
    if (HasParameter(text.substr(0, size), text.substr(size)) && std::exchange(found, size) != 0) return 0;
  }
  return found;
}

ValueTypes Tools::TypesOf(std::string_view name, std::string_view parameter) const {
  ValueTypes types;
  if (const auto tool = tools_.find(name); tool != tools_.end()) {
    const auto found = tool->second.named.find(parameter);
    types = found != tool->second.named.end() ? found->second : tool->second.others;
  }
  if (types != ValueTypes{.enforced = types.enforced}) return types;
  types.null = types.number = types.boolean = types.object = types.array = types.string = true;
  return types;
}

std::string ToTypedJson(std::string_view text, ValueTypes types) {
  const std::string_view bare = jinja::Strip(text, jinja::Side::kBoth);
  if (!types.string) {
    if (const std::string_view json = Respell(bare, types); types.enforced || IsJson(json)) return std::string(json);
  } else if (!IsSurelyString(text, types) && IsJson(bare) && HasType(bare, types)) {
    return std::string(bare);
  }
  return '"' + EscapeJson(text) + '"';
}

bool IsSurelyString(std::string_view text, ValueTypes types) {
  types.enforced = false;
  if (types == ValueTypes{.null = true, .string = true}) return !std::string_view("null").starts_with(text);
  const std::string_view start = jinja::Strip(text, jinja::Side::kLeft).substr(0, 1);
  const bool is_no_json = start.find_first_not_of("{[-0123456789tfn") == 0;
  return types == ValueTypes{.string = true} || (types.string && is_no_json);
}

std::string EscapeJson(std::string_view text) {
  const std::string quoted = Json(text).dump();
  return quoted.substr(1, quoted.size() - 2);
}

std::optional<std::string> ParseJsonString(std::string_view json) {
  if (!json.starts_with('"') || !IsJson(json)) return std::nullopt;
  return Json::parse(json).get<std::string>();
}

}  // namespace winnow
