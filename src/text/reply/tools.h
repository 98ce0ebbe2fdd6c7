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
  bool enforced = false;  // A grammar has kept the value to these, even where the JSON library would refuse it.

  bool operator==(const ValueTypes&) const = default;
};

// Whether it has the form of a tool's or a parameter's name.
bool IsIdentifier(std::string_view text);

class Tools {
 public:
  // `parameters` is the tool's JSON schema, or null. It is `enforced` if a grammar holds calls to it.
  // Throws Error if the references of all tools together take over about a second to follow.
  void Add(const std::string& name, const nlohmann::ordered_json* parameters, bool enforced = false);

  size_t bytes() const { return bytes_; }  // Of memory, roughly.
  bool Has(std::string_view name) const { return tools_.contains(name); }
  bool HasParameter(std::string_view name, std::string_view parameter) const;
  // A call to a tool that is not declared is passed on, so that the agent can tell the model so.
  bool MayBeCalled(std::string_view name) const { return Has(name) || IsIdentifier(name); }
  // Whether more text could make this such a name, or one that runs on into a parameter's.
  bool MayBegin(std::string_view name) const;
  // The length of the tool's name, if `text` is one and then one of its parameters in just one way. Otherwise 0.
  size_t SplitNameAndParameter(std::string_view text) const;

  // A parameter without a declared type may have any.
  ValueTypes TypesOf(std::string_view name, std::string_view parameter) const;

 private:
  struct Parameters {
    std::map<std::string, ValueTypes, std::less<>> named;
    ValueTypes others;
  };

  std::map<std::string, Parameters, std::less<>> tools_;
  size_t bytes_ = 0;
  int64_t budget_ = int64_t{1} << 26;
};

// The JSON for a value that the model wrote without quotes. It is a string only if it can be none of the other
// `types`. Where they exclude strings too, it is whatever JSON it holds, and a string as the last resort.
std::string ToTypedJson(std::string_view text, ValueTypes types);

// Whether a value that starts with `text` is a string, whatever follows.
bool IsSurelyString(std::string_view text, ValueTypes types);

bool IsJson(std::string_view text);

// What goes between the quotes of a JSON string. `text` must be valid UTF-8.
std::string EscapeJson(std::string_view text);

// Nothing unless `json` is one string.
std::optional<std::string> ParseJsonString(std::string_view json);

}  // namespace winnow
