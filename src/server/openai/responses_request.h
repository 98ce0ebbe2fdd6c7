#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/json.h"
#include "server/generation/served_model.h"

namespace winnow {

// A tool of the Responses API. The model sees each as a function.
struct ResponsesTool {
  enum class Kind : uint8_t {
    kFunction,
    kCustom,  // It takes free text, which the model passes as the argument kCustomInput.
    kSearch,  // For more tools, by the client.
  };

  std::string name;
  std::optional<std::string> space;  // Its namespace.
  Kind kind = Kind::kFunction;
};
using ResponsesTools = std::map<std::string, ResponsesTool>;  // By the name that the model sees.

inline constexpr const char* kCustomInput = "input";

// A request for a response as a chat request. It also lists the `tools`. Throws FieldError.
Json ResponsesToChat(const JsonObject& request, const ServedModel& model, ResponsesTools& tools);

}  // namespace winnow
