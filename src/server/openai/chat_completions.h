#pragma once

#include <functional>

#include "server/generation/served_model.h"
#include "server/http/server.h"
#include "server/json.h"

namespace winnow {

// POST /v1/chat/completions. Throws FieldError.
HttpReply StartChatCompletion(ServedModel& model, const Fields& fields, const std::function<void()>& wake);

}  // namespace winnow
