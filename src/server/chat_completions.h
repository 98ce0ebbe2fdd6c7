#pragma once

#include <functional>

#include "server/http.h"
#include "server/json.h"
#include "server/served_model.h"

namespace winnow {

// POST /v1/chat/completions. Throws FieldError.
HttpReply StartChatCompletion(ServedModel& model, const Fields& fields, const std::function<void()>& wake);

}  // namespace winnow
