#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "server/generation/generation_request.h"
#include "server/generation/served_model.h"
#include "text/reply/structure.h"

// The fields with which a request dictates the form of its answer. These throw FieldError.
namespace winnow {

struct AnswerFormat {
  std::string field;  // The one that asks for it.
  std::shared_ptr<const Structure> structure;
  bool may_hold_calls = false;  // A structural tag, which may spell out a model's markup.
};

// From response_format, structured_outputs or one of the guided_ fields that came before it.
std::optional<AnswerFormat> ReadAnswerFormat(const JsonObject& fields);

// Its normal form. See Normalize.
Schema ReadSchema(const Json& schema, const std::string& field, Strictness strictness, bool as_arguments = false);

// Does not wait for it.
PendingGrammar CompileGrammar(const Structure& structure, const std::string& field, const ServedModel& model);

}  // namespace winnow
