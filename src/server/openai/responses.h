#pragma once

#include <functional>

#include "base/json.h"
#include "server/generation/served_model.h"
#include "server/http/server.h"

namespace winnow {

// POST /v1/responses. Nothing is stored, so each request brings its whole conversation. Throws FieldError.
HttpReply StartResponse(ServedModel& model, const JsonObject& fields, const std::function<void()>& wake);

}  // namespace winnow
