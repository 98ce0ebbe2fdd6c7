#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

// JSON that users write. Every failure is a FieldError whose message names the field.
namespace winnow {

using Json = nlohmann::ordered_json;  // Templates see keys in the order of the request.

// `text` must hold one object, of bounded depth, since copying and printing it recurse. `field` is where it came from.
// A lone surrogate becomes U+FFFD.
Json ParseJsonObject(std::string_view text, const std::string& field);

// For what a model has written, which may be cut short or be no object at all.
Json ParseJsonObjectOrEmpty(std::string_view text);

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string DumpJson(const Json& value);

// Says that `field` must be `expected`, and shows what it is instead.
FieldError WrongValue(const std::string& field, std::string_view expected, const Json& value);

// The same error, if its field is one that `names` give the request's own name for.
FieldError Renamed(const FieldError& error, std::initializer_list<std::pair<std::string_view, std::string_view>> names);

// How the text parts of a message become one text.
std::string JoinLines(const std::vector<std::string>& texts);

// `list` must be an array of ids below `vocabulary`.
std::vector<int32_t> ReadTokenIds(const Json& list, const std::string& field, int vocabulary);

// A field that winnow does not implement, and the value (as JSON) with which it asks for nothing.
struct UnsupportedField {
  std::string_view name;
  std::string_view neutral = "null";
};

// A typed view of an object, which must outlive it. A field that is null counts as absent.
class Fields {
 public:
  // `path` leads from the request to the object, as in "messages[2]". Throws unless `object` is one.
  explicit Fields(const Json& object, std::string path = "");

  const Json& json() const { return *object_; }
  std::string Path(std::string_view name) const;

  const Json* Find(std::string_view name) const;
  const Json& Require(std::string_view name) const;

  std::optional<bool> Bool(std::string_view name) const;
  std::optional<int> Int(std::string_view name, int least, int most = std::numeric_limits<int>::max()) const;
  std::optional<int64_t> Int64(std::string_view name) const;
  std::optional<float> Float(std::string_view name) const;
  std::optional<std::string> String(std::string_view name) const;
  std::string RequireString(std::string_view name) const;
  std::optional<std::string> OneOf(std::string_view name, std::initializer_list<std::string_view> choices) const;
  std::string RequireOneOf(std::string_view name, std::initializer_list<std::string_view> choices) const;
  std::optional<Fields> Object(std::string_view name) const;
  std::vector<Fields> Objects(std::string_view name) const;  // An array of them; empty if absent.

  // Throws for the first of these that has anything but its neutral value.
  void Refuse(std::initializer_list<UnsupportedField> fields) const;

 private:
  const Json* object_;
  std::string path_;
};

}  // namespace winnow
