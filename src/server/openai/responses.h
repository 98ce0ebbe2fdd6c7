#pragma once

#include "base/json.h"
#include "server/generation/served_model.h"
#include "server/reply/reply.h"

namespace winnow {

// POST /v1/responses. Nothing is stored, so each request brings its whole conversation. Throws FieldError.
HttpReply StartResponse(ServedModel& model, const JsonObject& fields, const Caller& caller);

// POST /v1/responses/input_tokens
HttpResponse CountResponseTokens(const ServedModel& model, const JsonObject& fields);

}  // namespace winnow
