#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "engine/request.h"
#include "server/generation/served_model.h"
#include "server/generation/token_rules.h"
#include "server/metrics.h"
#include "server/request_log.h"
#include "text/reply/parser.h"
#include "text/stop_matcher.h"

namespace winnow {

struct PendingGrammar {
  std::shared_ptr<grammar::Compilation> compilation;
  std::string field;  // The one that asks for it.
};

// What every protocol and command asks for.
struct GenerationRequest {
  Clock::time_point arrived = Clock::now();
  std::shared_ptr<RequestRecord> record;  // Null unless it came by HTTP.
  std::vector<std::vector<int32_t>> prompts;
  int n = 1;         // Choices for each prompt. Those of prompt p have the indices p * n and up.
  Request settings;  // For every choice, but for its prompt, number and masks.
  TokenRules rules;
  std::optional<PendingGrammar> grammar;                     // It joins the rules once it is compiled.
  int default_max_tokens = std::numeric_limits<int>::max();  // Without settings.max_tokens. It shrinks to fit.

  size_t other_bytes = 0;  // Of what else is kept until the reply ends. The backlog counts them with the prompts.
  bool stream = false;     // Results are sent as they come, and not kept.
  StopStrings stop;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  std::optional<ReplySyntax> syntax;  // Asks for the text in parts too.
};

// Reads the fields on sampling and stopping that vLLM's protocols share, over the model's defaults. Prompts, limits
// and logprobs are left to the protocol. Throws FieldError, also for a field that asks for what is not implemented.
GenerationRequest ReadGenerationRequest(const JsonObject& fields, const ServedModel& model);

// A prompt of more tokens than this will be refused, however many more it has.
size_t TokensWorthCounting(const JsonObject& fields, const ServedModel& model);

// Adds a prompt, cut as truncate_prompt_tokens asks. The request's max_tokens must be set. Throws FieldError.
void AddPrompt(std::vector<int32_t> tokens, const JsonObject& fields, const ServedModel& model,
               GenerationRequest& request);

}  // namespace winnow
