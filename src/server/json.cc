#include "server/json.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/cancellation.h"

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
  explicit Builder(const std::string& field) : field_(field) {}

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
    std::map<std::string_view, Json*> places;
    for (size_t i = 0; i < keys.size(); ++i) {
      Json*& place = places[keys[i]];
      if (place == nullptr) place = &object.emplace_back(keys[i], nullptr).second;
      *place = std::move(values[i]);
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
  size_t values_ = 0;
  std::vector<Container> open_ = std::vector<Container>(1);  // Outermost first, after one that receives the document.
};

// Clients in languages with one kind of number may write 5 as 5.0.
std::optional<int64_t> AsInteger(const Json& value) {
  if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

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

}  // namespace

Json ParseJsonObject(std::string_view text, const std::string& field) {
  Builder builder(field);
  const std::optional<std::string> mended = WithoutLoneSurrogates(text);
  Json::sax_parse(mended ? *mended : text, &builder);
  Json value = builder.TakeDocument();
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

FieldError Renamed(const FieldError& error,
                   std::initializer_list<std::pair<std::string_view, std::string_view>> names) {
  const std::string_view message = error.what();
  for (const auto& [ours, theirs] : names) {
    if (error.field() != ours) continue;
    if (!message.starts_with(ours)) return {std::string(theirs), "{}", message};
    return {std::string(theirs), "{}{}", theirs, message.substr(ours.size())};
  }
  return error;
}

std::string JoinLines(const std::vector<std::string>& texts) { return fmt::format("{}", fmt::join(texts, "\n")); }

std::vector<int32_t> ReadTokenIds(const Json& list, const std::string& field, int vocabulary) {
  if (!list.is_array()) throw WrongValue(field, "a list of token ids", list);
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Json& item : list) {
    const std::optional<int64_t> id = AsInteger(item);
    if (!id || *id < 0 || *id >= vocabulary) {
      throw WrongValue(field, fmt::format("made of token ids from 0 to {}", vocabulary - 1), item);
    }
    ids.push_back(static_cast<int32_t>(*id));
  }
  return ids;
}

Fields::Fields(const Json& object, std::string path) : object_(&object), path_(std::move(path)) {
  if (!object.is_object()) throw WrongValue(path_, "an object", object);
}

std::string Fields::Path(std::string_view name) const {
  return path_.empty() ? std::string(name) : fmt::format("{}.{}", path_, name);
}

const Json* Fields::Find(std::string_view name) const {
  const auto found = object_->find(std::string(name));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json& Fields::Require(std::string_view name) const {
  const Json* value = Find(name);
  if (value == nullptr) throw FieldError(Path(name), "{} is required", Path(name));
  return *value;
}

std::optional<bool> Fields::Bool(std::string_view name) const {
  const Json* value = Find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) throw WrongValue(Path(name), "true or false", *value);
  return value->get<bool>();
}

std::optional<int> Fields::Int(std::string_view name, int least, int most) const {
  const std::optional<int64_t> number = Int64(name);
  if (!number) return std::nullopt;
  if (*number < least) throw WrongValue(Path(name), fmt::format("at least {}", least), *number);
  if (*number > most) throw WrongValue(Path(name), fmt::format("at most {}", most), *number);
  return static_cast<int>(*number);
}

std::optional<int64_t> Fields::Int64(std::string_view name) const {
  const Json* value = Find(name);
  if (value == nullptr) return std::nullopt;
  const std::optional<int64_t> number = AsInteger(*value);
  if (!number) throw WrongValue(Path(name), "an integer", *value);
  return number;
}

std::optional<float> Fields::Float(std::string_view name) const {
  const Json* value = Find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || std::abs(value->get<double>()) > std::numeric_limits<float>::max()) {
    throw WrongValue(Path(name), "a finite number", *value);
  }
  return value->get<float>();
}

std::optional<std::string> Fields::String(std::string_view name) const {
  if (Find(name) == nullptr) return std::nullopt;
  return RequireString(name);
}

std::string Fields::RequireString(std::string_view name) const {
  const Json& value = Require(name);
  if (!value.is_string()) throw WrongValue(Path(name), "a string", value);
  return value.get<std::string>();
}

std::optional<std::string> Fields::OneOf(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const Json* value = Find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string() || std::ranges::count(choices, value->get_ref<const std::string&>()) == 0) {
    throw WrongValue(Path(name), fmt::format("\"{}\"", fmt::join(choices, "\" or \"")), *value);
  }
  return value->get<std::string>();
}

std::string Fields::RequireOneOf(std::string_view name, std::initializer_list<std::string_view> choices) const {
  Require(name);
  return *OneOf(name, choices);
}

std::optional<Fields> Fields::Object(std::string_view name) const {
  const Json* value = Find(name);
  if (value == nullptr) return std::nullopt;
  return Fields(*value, Path(name));
}

std::vector<Fields> Fields::Objects(std::string_view name) const {
  const Json* list = Find(name);
  if (list == nullptr) return {};
  if (!list->is_array()) throw WrongValue(Path(name), "a list", *list);
  std::vector<Fields> objects;
  objects.reserve(list->size());
  for (const Json& item : *list) objects.emplace_back(item, fmt::format("{}[{}]", Path(name), objects.size()));
  return objects;
}

void Fields::Refuse(std::initializer_list<UnsupportedField> fields) const {
  for (const auto& [name, neutral] : fields) {
    const Json* value = Find(name);
    if (value == nullptr || *value == Json::parse(neutral)) continue;
    throw FieldError(Path(name), "{} is not supported: leave it out, or set it to {}", Path(name), neutral);
  }
}

}  // namespace winnow
