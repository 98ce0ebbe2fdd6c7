#pragma once

#include "server/generation_request.h"
#include "server/json.h"
#include "server/served_model.h"

namespace winnow {

// Gives `request` the prompt for a conversation, and the syntax of its reply. `conversation` has the fields of OpenAI's
// chat request, into which the other protocols translate theirs. Throws FieldError.
void AddConversation(const Fields& conversation, const ServedModel& model, GenerationRequest& request);

}  // namespace winnow
