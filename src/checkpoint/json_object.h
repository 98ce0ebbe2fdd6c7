#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace winnow {

// An object in one of a checkpoint's JSON documents. Null counts as absent. Its errors name the file and the key.
class JsonObject {
 public:
  static JsonObject Read(const std::filesystem::path& path);
  static JsonObject Parse(std::string_view text, std::string source);

  // Copies: with each key of `changes` in place of its own; with a list or string cut to at most `size` items.
  JsonObject Overridden(const JsonObject& changes) const;
  JsonObject Shortened(const std::string& key, size_t size) const;

  // T is bool, int64_t, double, std::string, JsonObject, or a vector of int64_t or std::string.
  template <typename T>
  std::optional<T> Find(const std::string& key) const;

  template <typename T>
  T Get(const std::string& key) const {
    std::optional<T> value = Find<T>(key);
    if (!value) throw Error("{} is missing", Name(key));
    return *std::move(value);
  }

  // A whole number from `min` to `max`. It is required unless there is a fallback.
  int Int(const std::string& key, int min, int max, std::optional<int> fallback = std::nullopt) const;

  template <typename T>  // bool, int64_t, std::string or JsonObject.
  bool Is(const std::string& key) const;
  bool IsList(const std::string& key) const;
  std::vector<std::string> Keys() const;  // Sorted.

  // "FILE: KEY is VALUE; `rule`"
  Error Refusal(const std::string& key, std::string_view rule) const;

 private:
  JsonObject(std::shared_ptr<const nlohmann::json> json, std::string prefix);
  std::string Name(const std::string& key) const { return prefix_ + key; }

  std::shared_ptr<const nlohmann::json> json_;  // Keeps the whole document alive.
  std::string prefix_;
};

// A key that may be absent, but has only one value that we run.
template <typename T>
void Expect(const JsonObject& json, const std::string& key, const T& supported) {
  if (json.Find<T>(key).value_or(supported) != supported) {
    throw json.Refusal(key, fmt::format("only {} is supported", supported));
  }
}

}  // namespace winnow
