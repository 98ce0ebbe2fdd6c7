#pragma once

#include <nlohmann/json_fwd.hpp>

#include <span>
#include <string>

#include "text/reply/call_reader.h"
#include "text/reply/parser.h"

// The grammar of a reply, put together from the formats of XGrammar's structural tags. It is the counterpart of
// ReplyParser: what one allows, the other reads.
namespace winnow {

using Structure = nlohmann::ordered_json;

// One JSON value. White space is bounded, so that a model cannot fill its context with it.
Structure JsonValue(const nlohmann::ordered_json& schema);

struct CallableTool {
  std::string name;
  const nlohmann::ordered_json* parameters = nullptr;  // A JSON schema. Null allows any.
};

// Calls and nothing else: one, or with `several` one or more.
Structure OnlyCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several);
// Any text, in which every call that opens is well formed.
Structure TextWithCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several);

// `answer`, after whatever reasoning the prompt leaves room for.
Structure AfterReasoning(ReasoningState reasoning, const CallFormat& format, Structure answer);

}  // namespace winnow
