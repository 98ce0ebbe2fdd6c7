#pragma once

#include <functional>

#include "base/json.h"
#include "server/generation/served_model.h"
#include "server/http/server.h"

namespace winnow {

// POST /v1/completions. Throws FieldError.
HttpReply StartCompletion(ServedModel& model, const JsonObject& fields, const std::function<void()>& wake);

}  // namespace winnow
