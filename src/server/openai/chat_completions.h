#pragma once

#include "base/json.h"
#include "server/generation/served_model.h"
#include "server/reply/reply.h"

namespace winnow {

// POST /v1/chat/completions. Throws FieldError.
HttpReply StartChatCompletion(ServedModel& model, const JsonObject& fields, const Caller& caller);

}  // namespace winnow
