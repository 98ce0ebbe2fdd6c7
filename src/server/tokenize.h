#pragma once

#include "base/json.h"
#include "server/generation/served_model.h"
#include "server/http/server.h"

namespace winnow {

// POST /tokenize and /detokenize. They throw FieldError.
HttpResponse Tokenize(const ServedModel& model, const JsonObject& fields);
HttpResponse Detokenize(const ServedModel& model, const JsonObject& fields);

// GET /tokenizer_info: what tokenizer_config.json says, with each special token as its text.
HttpResponse DescribeTokenizer(const ServedModel& model);

}  // namespace winnow
