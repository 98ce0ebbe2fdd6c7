#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

// JSON that users write, in requests, flags and files.
namespace winnow {

using Json = nlohmann::ordered_json;  // Templates see keys in the order of the request.

// `text` must hold one object, of bounded depth, since copying and printing it recurse. `field` is where it came from.
// A lone surrogate becomes U+FFFD. Throws FieldError.
Json ParseJsonObject(std::string_view text, const std::string& field);

// For what a model has written, which may be cut short or be no object at all.
Json ParseJsonObjectOrEmpty(std::string_view text);

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string DumpJson(const Json& value);

// Says that `field` must be `expected`, and shows what it is instead.
FieldError WrongValue(const std::string& field, std::string_view expected, const Json& value);

// A field that winnow does not implement, and the value (as JSON) with which it asks for nothing.
struct UnsupportedField {
  std::string_view name;
  std::string_view neutral = "null";
};

// `value`, if it is a whole number. Languages with one kind of number may write 5 as 5.0.
std::optional<int64_t> AsInteger(const Json& value);

// Reads an object's fields by type. A field that is null counts as absent. A wrong one throws an Error that names
// it by its path, and the file if there is one. In a request that is a FieldError.
class JsonObject {
 public:
  // A view of a part of a request, which must outlive it. `path` leads there, as in "messages[2]". Throws unless
  // `object` is one.
  explicit JsonObject(const Json& object, std::string path = "");

  // These own their document, and find a key among very many quickly. `source` names the text in messages.
  static JsonObject Read(const std::filesystem::path& file);
  static JsonObject Parse(std::string_view text, const std::string& source);
  // Copies of those: with each key of `changes` in place of its own; with a list or string cut to at most `size` items.
  JsonObject Overridden(const JsonObject& changes) const;
  JsonObject Shortened(std::string_view key, size_t size) const;
  // A copy with the members of the object at `key`, if there is one, beside its own, which take precedence.
  JsonObject Flattened(std::string_view key) const;

  const Json& json() const { return *object_; }
  std::string Path(std::string_view key) const;
  std::vector<std::string> Keys() const;  // Sorted, unless it is a view of a request.

  const Json* Find(std::string_view key) const;
  const Json& Require(std::string_view key) const;

  // T is bool, int64_t, float, double, std::string, JsonObject, or a vector of int64_t or std::string.
  template <typename T>
  std::optional<T> Find(std::string_view key) const;

  template <typename T>
  T Get(std::string_view key) const {
    Require(key);
    return *Find<T>(key);
  }

  template <typename T>  // bool, int64_t, std::string or JsonObject.
  bool Is(std::string_view key) const;
  bool IsList(std::string_view key) const;

  std::optional<int> FindInt(std::string_view key, int least, int most = std::numeric_limits<int>::max()) const;
  // It is required unless there is a fallback.
  int GetInt(std::string_view key, int least, int most, std::optional<int> fallback = std::nullopt) const;
  std::optional<std::string> OneOf(std::string_view key, std::initializer_list<std::string_view> choices) const;
  std::string RequireOneOf(std::string_view key, std::initializer_list<std::string_view> choices) const;
  std::vector<JsonObject> Objects(std::string_view key) const;  // An array of them; empty if absent.

  // Throws for the first of these that has anything but its neutral value.
  void Refuse(std::initializer_list<UnsupportedField> fields) const;
  // "FILE: KEY is VALUE; `rule`"
  Error Refusal(std::string_view key, std::string_view rule) const;

 private:
  struct Document;

  static JsonObject Own(Json root, std::string source);
  JsonObject Child(const Json& object, std::string path) const;
  const Json* Member(std::string_view key) const;  // Even if it is null.
  std::string Name(std::string_view key) const;    // With the file.
  [[noreturn]] void Expected(std::string_view key, std::string_view what) const;

  const Json* object_;
  std::string path_;
  std::shared_ptr<const Document> document_;  // Null for a view of a request.
};

// A key that may be absent, but has only one value that we run.
template <typename T>
void Expect(const JsonObject& json, std::string_view key, const T& supported) {
  if (json.Find<T>(key).value_or(supported) != supported) {
    throw json.Refusal(key, fmt::format("only {} is supported", supported));
  }
}

}  // namespace winnow
