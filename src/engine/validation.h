#pragma once

#include "engine/engine.h"
#include "engine/request.h"

namespace winnow {

// Throws FieldError if the engine that `info` describes cannot serve the request.
void ValidateRequest(const Request& request, const EngineInfo& info);

}  // namespace winnow
