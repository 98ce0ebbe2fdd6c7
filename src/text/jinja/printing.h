#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace winnow::jinja {

// Python's str(). Throws Error for functions, generators and the like, which Python shows by address or type.
void AppendText(const Value& value, std::string& text);
std::string ToText(const Value& value);

// The parameters of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
};

std::string ToJson(const Value& value, const JsonStyle& style);

}  // namespace winnow::jinja
