#pragma once

#include <string_view>

namespace winnow {

// Checks every key of vLLM's --speculative-config, and returns the number of drafts. Throws FieldError.
int ParseSpeculativeConfig(std::string_view json);

}  // namespace winnow
