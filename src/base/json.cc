#include "base/json.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <type_traits>
#include <utility>

#include "base/cancellation.h"
#include "base/file.h"

namespace winnow {
namespace {

constexpr size_t kMaxDepth = 128;
constexpr size_t kMaxValues = size_t{1} << 23;  // Each takes far more memory than its text.
constexpr size_t kMaxQuotedBytes = 200;

std::string Abridged(std::string_view text) {
  return text.size() > kMaxQuotedBytes ? fmt::format("{}...", text.substr(0, kMaxQuotedBytes)) : std::string(text);
}

// Builds a document from the parser's events. The library's own builder has no limit on depth, and compares each key
// of an ordered object with all before it, which takes minutes for a key to each token of a vocabulary.
class Builder final : public Json::json_sax_t {
 public:
  Builder(const std::string& field, bool sorts_keys) : field_(field), sorts_keys_(sorts_keys) {}

  Json TakeDocument() { return std::move(open_.front().values.front()); }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t& value) override { return Add(std::move(value)); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_array() override { return Add(Close().values); }
  bool start_object(size_t /*size*/) override { return Open(); }

  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  // A repeated key keeps its first place and takes its last value, as in Python.
  bool end_object() override {
    auto [keys, values] = Close();
    Json::object_t object;
    object.reserve(keys.size());
    std::map<std::string_view, size_t> last;
    for (size_t i = 0; i < keys.size(); ++i) last[keys[i]] = i;
    if (sorts_keys_) {
      for (const auto& [key, i] : last) object.emplace_back(key, std::move(values[i]));
    } else {
      for (const std::string& key : keys) {
        if (const auto entry = last.extract(key)) object.emplace_back(key, std::move(values[entry.mapped()]));
      }
    }
    return Add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view what = error.what();  // "[json.exception.parse_error.101] The cause"
    throw FieldError(field_, "{} is not valid JSON: {}", field_, Abridged(what.substr(what.find(' ') + 1)));
  }

 private:
  struct Container {
    std::vector<std::string> keys;  // Empty in an array.
    Json::array_t values;
  };

  bool Add(Json value) {
    CancellationScope::Check();
    if (++values_ > kMaxValues) throw FieldError(field_, "{} has more than {} values", field_, kMaxValues);
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool Open() {
    if (open_.size() > kMaxDepth) throw FieldError(field_, "{} is nested more than {} levels deep", field_, kMaxDepth);
    open_.emplace_back();
    return true;
  }

  Container Close() {
    Container innermost = std::move(open_.back());
    open_.pop_back();
    return innermost;
  }

  const std::string& field_;
  bool sorts_keys_;
  size_t values_ = 0;
  std::vector<Container> open_ = std::vector<Container>(1);  // Outermost first, after one that receives the document.
};

// A client in JavaScript that cuts a text through an emoji sends half of a surrogate pair, which the library refuses.
// Returns the text with U+FFFD for each, or nothing if it has none.
std::optional<std::string> WithoutLoneSurrogates(std::string_view json) {
  const auto has_half = [&](size_t at, std::string_view second_digits) {
    const std::string_view escape = json.substr(std::min(at, json.size()), 6);
    return escape.size() == 6 && (escape.starts_with("\\ud") || escape.starts_with("\\uD")) &&
           second_digits.find(escape[3]) != std::string_view::npos;
  };
  std::optional<std::string> mended;
  for (size_t at = json.find('\\'); at < json.size(); at = json.find('\\', at + 2)) {
    if (has_half(at, "89abAB") && has_half(at + 6, "cdefCDEF")) {
      at += 6;
    } else if (has_half(at, "89abcdefABCDEF")) {
      (mended ? *mended : mended.emplace(json)).replace(at + 2, 4, "fffd");
    }
  }
  return mended;
}

Json ParseJson(std::string_view text, const std::string& field, bool sorts_keys) {
  Builder builder(field, sorts_keys);
  const std::optional<std::string> mended = WithoutLoneSurrogates(text);
  Json::sax_parse(mended ? *mended : text, &builder);
  return builder.TakeDocument();
}

template <typename T>
bool Holds(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean();
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return AsInteger(value).has_value();
  } else if constexpr (std::is_floating_point_v<T>) {
    return value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<T>::max();
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string();
  } else if constexpr (std::is_same_v<T, JsonObject>) {
    return value.is_object();
  } else {
    return value.is_array() && std::all_of(value.begin(), value.end(), Holds<typename T::value_type>);
  }
}

template <typename T>
constexpr std::string_view kTypeName = "an object";
template <>
constexpr std::string_view kTypeName<bool> = "true or false";
template <>
constexpr std::string_view kTypeName<int64_t> = "an integer";
template <>
constexpr std::string_view kTypeName<float> = "a finite number";
template <>
constexpr std::string_view kTypeName<double> = "a number";
template <>
constexpr std::string_view kTypeName<std::string> = "a string";
template <>
constexpr std::string_view kTypeName<std::vector<int64_t>> = "a list of integers";
template <>
constexpr std::string_view kTypeName<std::vector<std::string>> = "a list of strings";

std::string Describe(const Json& value) {
  if (value.is_object()) return "an object";
  if (value.is_array() && (value.size() > 4 || !std::ranges::all_of(value, &Json::is_primitive))) {
    return fmt::format("a list of {}", value.size());
  }
  return DumpJson(value);
}

}  // namespace

Json ParseJsonObject(std::string_view text, const std::string& field) {
  Json value = ParseJson(text, field, /*sorts_keys=*/false);
  if (!value.is_object()) throw WrongValue(field, "a JSON object", value);
  return value;
}

Json ParseJsonObjectOrEmpty(std::string_view text) {
  try {
    return ParseJsonObject(text, "text");
  } catch (const FieldError&) {
    return Json::object();
  }
}

std::string DumpJson(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

FieldError WrongValue(const std::string& field, std::string_view expected, const Json& value) {
  return {field, "{} must be {}, not {}", field, expected, Abridged(DumpJson(value))};
}

std::optional<int64_t> AsInteger(const Json& value) {
  if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

struct JsonObject::Document {
  Json root;  // The keys of its objects are sorted.
  std::string source;
};

JsonObject::JsonObject(const Json& object, std::string path) : object_(&object), path_(std::move(path)) {
  if (!object.is_object()) throw WrongValue(path_, "an object", object);
}

JsonObject JsonObject::Read(const std::filesystem::path& file) { return Parse(ReadPythonJson(file), file.string()); }

JsonObject JsonObject::Parse(std::string_view text, const std::string& source) {
  try {
    return Own(ParseJson(text, source, /*sorts_keys=*/true), source);
  } catch (const FieldError& error) {
    throw Error("{}", error.what());  // A file is no field of a request.
  }
}

JsonObject JsonObject::Own(Json root, std::string source) {
  if (!root.is_object()) throw Error("{} must hold a JSON object", source);
  auto document = std::make_shared<const Document>(Document{std::move(root), std::move(source)});
  JsonObject object(document->root);
  object.document_ = std::move(document);
  return object;
}

JsonObject JsonObject::Overridden(const JsonObject& changes) const {
  Json merged = *object_;
  merged.update(changes.json());
  return Parse(DumpJson(merged), fmt::format("{}: with {}", document_->source, changes.document_->source));
}

JsonObject JsonObject::Shortened(std::string_view key, size_t size) const {
  if (Find(key) == nullptr) return *this;
  Json copy = *object_;
  Json& value = copy[std::string(key)];
  if (value.is_string()) value = value.get<std::string>().substr(0, size);
  while (value.is_array() && value.size() > size) value.erase(size);
  return Own(std::move(copy), document_->source);
}

JsonObject JsonObject::Flattened(std::string_view key) const {
  const auto inner = Find<JsonObject>(key);
  if (!inner) return *this;
  Json merged = inner->json();
  merged.update(*object_);
  return Parse(DumpJson(merged), document_->source);
}

JsonObject JsonObject::Child(const Json& object, std::string path) const {
  JsonObject child(object, std::move(path));
  child.document_ = document_;
  return child;
}

std::string JsonObject::Path(std::string_view key) const {
  return path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
}

std::string JsonObject::Name(std::string_view key) const {
  return document_ ? fmt::format("{}: {}", document_->source, Path(key)) : Path(key);
}

std::vector<std::string> JsonObject::Keys() const {
  std::vector<std::string> keys;
  keys.reserve(object_->size());
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

const Json* JsonObject::Member(std::string_view key) const {
  const auto& members = object_->get_ref<const Json::object_t&>();
  const auto key_of = [](const auto& member) { return std::string_view(member.first); };
  const auto found =
      document_ ? std::ranges::lower_bound(members, key, {}, key_of) : std::ranges::find(members, key, key_of);
  return found != members.end() && found->first == key ? &found->second : nullptr;
}

const Json* JsonObject::Find(std::string_view key) const {
  const Json* value = Member(key);
  return value == nullptr || value->is_null() ? nullptr : value;
}

const Json& JsonObject::Require(std::string_view key) const {
  if (const Json* value = Find(key)) return *value;
  if (document_) throw Error("{} is missing", Name(key));
  throw FieldError(Path(key), "{} is required", Path(key));
}

void JsonObject::Expected(std::string_view key, std::string_view what) const {
  if (document_) throw Refusal(key, fmt::format("it must be {}", what));
  throw WrongValue(Path(key), what, Require(key));
}

Error JsonObject::Refusal(std::string_view key, std::string_view rule) const {
  const Json* value = Member(key);
  return Error("{} is {}; {}", Name(key), value != nullptr ? Describe(*value) : "missing", rule);
}

template <typename T>
std::optional<T> JsonObject::Find(std::string_view key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!Holds<T>(*value)) Expected(key, kTypeName<T>);
  if constexpr (std::is_same_v<T, JsonObject>) {
    return Child(*value, Path(key));
  } else {
    return value->get<T>();
  }
}

template std::optional<bool> JsonObject::Find(std::string_view) const;
template std::optional<int64_t> JsonObject::Find(std::string_view) const;
template std::optional<float> JsonObject::Find(std::string_view) const;
template std::optional<double> JsonObject::Find(std::string_view) const;
template std::optional<std::string> JsonObject::Find(std::string_view) const;
template std::optional<JsonObject> JsonObject::Find(std::string_view) const;
template std::optional<std::vector<int64_t>> JsonObject::Find(std::string_view) const;
template std::optional<std::vector<std::string>> JsonObject::Find(std::string_view) const;

template <typename T>
bool JsonObject::Is(std::string_view key) const {
  const Json* value = Find(key);
  return value != nullptr && Holds<T>(*value);
}

template bool JsonObject::Is<bool>(std::string_view) const;
template bool JsonObject::Is<int64_t>(std::string_view) const;
template bool JsonObject::Is<std::string>(std::string_view) const;
template bool JsonObject::Is<JsonObject>(std::string_view) const;

bool JsonObject::IsList(std::string_view key) const {
  const Json* value = Find(key);
  return value != nullptr && value->is_array();
}

std::optional<int> JsonObject::FindInt(std::string_view key, int least, int most) const {
  const std::optional<int64_t> number = Find<int64_t>(key);
  if (!number) return std::nullopt;
  if (*number < least) Expected(key, fmt::format("at least {}", least));
  if (*number > most) Expected(key, fmt::format("at most {}", most));
  return static_cast<int>(*number);
}

int JsonObject::GetInt(std::string_view key, int least, int most, std::optional<int> fallback) const {
  const int64_t number = fallback ? Find<int64_t>(key).value_or(*fallback) : Get<int64_t>(key);
  if (number < least || number > most) Expected(key, fmt::format("from {} to {}", least, most));
  return static_cast<int>(number);
}

std::optional<std::string> JsonObject::OneOf(std::string_view key,
                                             std::initializer_list<std::string_view> choices) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string() || std::ranges::count(choices, value->get_ref<const std::string&>()) == 0) {
    Expected(key, fmt::format("\"{}\"", fmt::join(choices, "\" or \"")));
  }
  return value->get<std::string>();
}

std::string JsonObject::RequireOneOf(std::string_view key, std::initializer_list<std::string_view> choices) const {
  Require(key);
  return *OneOf(key, choices);
}

std::vector<JsonObject> JsonObject::Objects(std::string_view key) const {
  const Json* list = Find(key);
  if (list == nullptr) return {};
  if (!list->is_array()) Expected(key, "a list");
  std::vector<JsonObject> objects;
  objects.reserve(list->size());
  for (const Json& item : *list) objects.push_back(Child(item, fmt::format("{}[{}]", Path(key), objects.size())));
  return objects;
}

void JsonObject::Refuse(std::initializer_list<UnsupportedField> fields) const {
  for (const auto& [name, neutral] : fields) {
    const Json* value = Find(name);
    if (value == nullptr || *value == Json::parse(neutral)) continue;
    throw FieldError(Path(name), "{} is not supported: leave it out, or set it to {}", Path(name), neutral);
  }
}

}  // namespace winnow
