#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

// The tools of a request, and the JSON that their arguments become.
namespace winnow {

// The JSON types that a value may have.
struct ValueTypes {
  bool null = false;
  bool integer = false;
  bool number = false;
  bool boolean = false;
  bool object = false;
  bool array = false;
  bool string = false;
  bool padded = false;  // Space around a string is a grammar's doing, and no part of it.

  bool operator==(const ValueTypes&) const = default;
};

class Tools {
 public:
  // `parameters` is the tool's JSON schema, or null. It is `enforced` if a grammar holds calls to it.
  void Add(const std::string& name, const nlohmann::ordered_json* parameters, bool enforced = false);

  bool Has(std::string_view name) const { return tools_.contains(name); }
  // A parameter without a declared type is a string.
  ValueTypes TypesOf(std::string_view name, std::string_view parameter) const;

 private:
  using Parameters = std::map<std::string, ValueTypes, std::less<>>;
  std::map<std::string, Parameters, std::less<>> tools_;
};

// The JSON for a value that the model wrote without quotes. It is a string only if it can be none of the other
// `types`. Where they exclude strings too, it is whatever JSON it holds, and a string as the last resort.
std::string ToTypedJson(std::string_view text, ValueTypes types);

// Whether a value that starts with `text` is a string, whatever follows.
bool IsSurelyString(std::string_view text, ValueTypes types);

// What goes between the quotes of a JSON string. `text` must be valid UTF-8.
std::string EscapeJson(std::string_view text);

// Nothing unless `json` is one string.
std::optional<std::string> ParseJsonString(std::string_view json);

}  // namespace winnow
