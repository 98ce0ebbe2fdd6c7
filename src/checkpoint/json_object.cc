#include "checkpoint/json_object.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <type_traits>
#include <utility>

#include "base/file.h"

namespace winnow {
namespace {

using Json = nlohmann::json;

template <typename T>
bool Holds(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean();
  } else if constexpr (std::is_same_v<T, int64_t>) {
    if (value.is_number_float()) return std::abs(value.get<double>()) < 0x1p53 && value == value.get<int64_t>();
    return value.is_number_integer() && !(value.is_number_unsigned() && value.get<int64_t>() < 0);
  } else if constexpr (std::is_same_v<T, double>) {
    return value.is_number();
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string();
  } else if constexpr (std::is_same_v<T, JsonObject>) {
    return value.is_object();
  } else {
    return value.is_array() && std::all_of(value.begin(), value.end(), Holds<typename T::value_type>);
  }
}

template <typename T>
constexpr std::string_view kRule = "it must be an object";
template <>
constexpr std::string_view kRule<bool> = "it must be true or false";
template <>
constexpr std::string_view kRule<int64_t> = "it must be a whole number";
template <>
constexpr std::string_view kRule<double> = "it must be a number";
template <>
constexpr std::string_view kRule<std::string> = "it must be a string";
template <>
constexpr std::string_view kRule<std::vector<int64_t>> = "it must be a list of whole numbers";
template <>
constexpr std::string_view kRule<std::vector<std::string>> = "it must be a list of strings";

std::string Describe(const Json& value) {
  if (value.is_object()) return "an object";
  if (value.is_array() && (value.size() > 4 || !std::ranges::all_of(value, &Json::is_primitive))) {
    return fmt::format("a list of {}", value.size());
  }
  return value.dump();
}

}  // namespace

JsonObject::JsonObject(std::shared_ptr<const Json> json, std::string prefix)
    : json_(std::move(json)), prefix_(std::move(prefix)) {}

JsonObject JsonObject::Read(const std::filesystem::path& path) { return Parse(ReadPythonJson(path), path.string()); }

JsonObject JsonObject::Parse(std::string_view text, std::string source) {
  try {
    auto json = std::make_shared<const Json>(Json::parse(text));
    if (!json->is_object()) throw Error("{} must hold a JSON object", source);
    return {std::move(json), std::move(source) + ": "};
  } catch (const Json::exception& error) {
    throw Error("{} is not valid JSON: {}", source, error.what());
  }
}

JsonObject JsonObject::Overridden(const JsonObject& changes) const {
  auto json = std::make_shared<Json>(*json_);
  json->update(*changes.json_);
  return {std::move(json), fmt::format("{}with {}", prefix_, changes.prefix_)};
}

JsonObject JsonObject::Shortened(const std::string& key, size_t size) const {
  auto json = std::make_shared<Json>(*json_);
  Json& value = (*json)[key];
  if (value.is_string()) value = value.get<std::string>().substr(0, size);
  while (value.is_array() && value.size() > size) value.erase(size);
  return {std::move(json), prefix_};
}

template <typename T>
std::optional<T> JsonObject::Find(const std::string& key) const {
  const auto found = json_->find(key);
  if (found == json_->end() || found->is_null()) return std::nullopt;
  if (!Holds<T>(*found)) throw Refusal(key, kRule<T>);
  if constexpr (std::is_same_v<T, JsonObject>) {
    return JsonObject({json_, &*found}, Name(key) + ".");
  } else {
    return found->template get<T>();
  }
}

template std::optional<bool> JsonObject::Find(const std::string&) const;
template std::optional<int64_t> JsonObject::Find(const std::string&) const;
template std::optional<double> JsonObject::Find(const std::string&) const;
template std::optional<std::string> JsonObject::Find(const std::string&) const;
template std::optional<JsonObject> JsonObject::Find(const std::string&) const;
template std::optional<std::vector<int64_t>> JsonObject::Find(const std::string&) const;
template std::optional<std::vector<std::string>> JsonObject::Find(const std::string&) const;

int JsonObject::Int(const std::string& key, int min, int max, std::optional<int> fallback) const {
  const int64_t value = fallback ? Find<int64_t>(key).value_or(*fallback) : Get<int64_t>(key);
  if (value < min || value > max) throw Refusal(key, fmt::format("it must be from {} to {}", min, max));
  return static_cast<int>(value);
}

template <typename T>
bool JsonObject::Is(const std::string& key) const {
  return json_->contains(key) && Holds<T>(json_->at(key));
}

template bool JsonObject::Is<bool>(const std::string&) const;
template bool JsonObject::Is<int64_t>(const std::string&) const;
template bool JsonObject::Is<std::string>(const std::string&) const;
template bool JsonObject::Is<JsonObject>(const std::string&) const;

bool JsonObject::IsList(const std::string& key) const { return json_->contains(key) && json_->at(key).is_array(); }

std::vector<std::string> JsonObject::Keys() const {
  std::vector<std::string> keys;
  keys.reserve(json_->size());
  for (const auto& item : json_->items()) keys.push_back(item.key());
  return keys;
}

Error JsonObject::Refusal(const std::string& key, std::string_view rule) const {
  return Error("{} is {}; {}", Name(key), json_->contains(key) ? Describe(json_->at(key)) : "missing", rule);
}

}  // namespace winnow
