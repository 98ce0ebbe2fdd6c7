#pragma once

#include "base/json.h"
#include "server/generation/served_model.h"
#include "server/http/server.h"
#include "server/reply/reply.h"

// Anthropic's API.
namespace winnow {

// POST /v1/messages and /v1/messages/count_tokens. They throw FieldError.
HttpReply StartMessage(ServedModel& model, const JsonObject& fields, const Caller& caller);
HttpResponse CountMessageTokens(const ServedModel& model, const JsonObject& fields);

HttpResponse AnthropicError(const Failure& failure);

}  // namespace winnow
