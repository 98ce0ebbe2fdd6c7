#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace winnow {

// An environment variable. An empty one counts as unset.
inline std::optional<std::string> Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing writes the environment.
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace winnow
