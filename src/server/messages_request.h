#pragma once

#include "server/json.h"

namespace winnow {

// Anthropic's request as OpenAI's chat request. Throws FieldError.
Json MessagesToChat(const Fields& request);

}  // namespace winnow
