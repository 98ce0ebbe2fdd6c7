#pragma once

#include "base/json.h"
#include "server/chat/content_parts.h"

namespace winnow {

// Anthropic's request as OpenAI's chat request. Throws FieldError.
Json MessagesToChat(const JsonObject& request, const ContentParts& parts);

}  // namespace winnow
