#pragma once

#include "base/json.h"
#include "server/generation/generation_request.h"
#include "server/generation/served_model.h"

// OpenAI's chat request, into which the other protocols translate theirs. These throw FieldError.
namespace winnow {

// All but what shapes only the response, such as logprobs.
GenerationRequest ReadChatRequest(const JsonObject& chat, const ServedModel& model);

// The start of a translation: the fields that every protocol takes under the same names.
Json CopySharedFields(const JsonObject& fields);

}  // namespace winnow
