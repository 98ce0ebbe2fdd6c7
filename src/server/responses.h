#pragma once

#include <functional>

#include "server/http.h"
#include "server/json.h"
#include "server/served_model.h"

namespace winnow {

// POST /v1/responses. Nothing is stored, so each request brings its whole conversation. Throws FieldError.
HttpReply StartResponse(ServedModel& model, const Fields& fields, const std::function<void()>& wake);

}  // namespace winnow
