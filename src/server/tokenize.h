#pragma once

#include "server/http.h"
#include "server/json.h"
#include "server/served_model.h"

namespace winnow {

// POST /tokenize and /detokenize. They throw FieldError.
HttpResponse Tokenize(const ServedModel& model, const Fields& fields);
HttpResponse Detokenize(const ServedModel& model, const Fields& fields);

// GET /tokenizer_info: what tokenizer_config.json says, with each special token as its text.
HttpResponse DescribeTokenizer(const ServedModel& model);

}  // namespace winnow
