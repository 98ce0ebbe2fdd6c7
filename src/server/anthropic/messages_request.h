#pragma once

#include "server/chat/content_parts.h"
#include "server/json.h"

namespace winnow {

// Anthropic's request as OpenAI's chat request. Throws FieldError.
Json MessagesToChat(const Fields& request, const ContentParts& parts);

}  // namespace winnow
