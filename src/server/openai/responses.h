#pragma once

#include <functional>

#include "server/generation/served_model.h"
#include "server/http/server.h"
#include "server/json.h"

namespace winnow {

// POST /v1/responses. Nothing is stored, so each request brings its whole conversation. Throws FieldError.
HttpReply StartResponse(ServedModel& model, const Fields& fields, const std::function<void()>& wake);

}  // namespace winnow
