#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace winnow {

inline std::optional<std::string> VariableEvenIfEmpty(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return value;
}

// An environment variable. An empty one counts as unset.
inline std::optional<std::string> Variable(const char* name) {
  std::optional<std::string> value = VariableEvenIfEmpty(name);
  return value == "" ? std::nullopt : value;
}

}  // namespace winnow
