#pragma once

#include <string_view>

#include "engine/options.h"

namespace winnow {

// Checks every key of vLLM's --speculative-config, and sets the options that they stand for. Throws FieldError.
void ParseSpeculativeConfig(std::string_view json, EngineOptions& options);

}  // namespace winnow
