#pragma once

#include <functional>

#include "server/generation/served_model.h"
#include "server/http/server.h"
#include "server/json.h"
#include "server/reply/reply.h"

// Anthropic's API.
namespace winnow {

// POST /v1/messages and /v1/messages/count_tokens. They throw FieldError.
HttpReply StartMessage(ServedModel& model, const Fields& fields, const std::function<void()>& wake);
HttpResponse CountMessageTokens(const ServedModel& model, const Fields& fields);

HttpResponse AnthropicError(const Failure& failure);

}  // namespace winnow
