#pragma once

#include <string_view>

#include "engine/options.h"

namespace winnow {

// Takes cudagraph_mode from vLLM's --compilation-config, whose other keys have no effect. Throws FieldError.
void ParseCompilationConfig(std::string_view json, EngineOptions& options);

}  // namespace winnow
