#pragma once

#include <string_view>

#include "cli/flags/model_source.h"
#include "engine/options.h"

namespace winnow {

// Checks every key of vLLM's --speculative-config, and sets the options that they stand for. Throws FieldError.
void ParseSpeculativeConfig(std::string_view json, ModelSource& source, EngineOptions& options);

}  // namespace winnow
