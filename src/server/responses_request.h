#pragma once

#include <map>
#include <optional>
#include <string>

#include "server/json.h"

namespace winnow {

// A tool of the Responses API. The model sees each as a function.
struct ResponsesTool {
  std::string name;
  std::optional<std::string> space;  // Its namespace.
  bool custom = false;               // It takes free text, which the model passes as the argument kCustomInput.
};
using ResponsesTools = std::map<std::string, ResponsesTool>;  // By the name that the model sees.

inline constexpr const char* kCustomInput = "input";

// A request for a response as a chat request. It also lists the `tools`. Throws FieldError.
Json ResponsesToChat(const Fields& request, ResponsesTools& tools);

}  // namespace winnow
