#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/parser.h"
#include "text/schema/normalize.h"

// The grammar of a reply, put together from the formats of XGrammar's structural tags. It is the counterpart of
// ReplyParser: what one allows, the other reads.
namespace winnow {

using Structure = nlohmann::ordered_json;

// The time to compile grows with it, on one of the few threads that read requests.
inline constexpr size_t kMaxGrammarBytes = size_t{1} << 20;

Structure Text(std::string_view text);
// Either of these is the empty text if it gets no part.
Structure Sequence(std::vector<Structure> parts);
Structure Either(std::vector<Structure> choices);

// One JSON value, of a `part` of a schema in normal form. White space is bounded, so that a model cannot fill its
// context with it.
Structure JsonValue(const Schema& part, const Schema& root);

struct CallableTool {
  std::string name;
  std::shared_ptr<const Schema> parameters;  // In normal form, for arguments. Null allows any.
};

// Calls and nothing else: one, or with `several` one or more.
Structure OnlyCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several);
// Any text, in which every call that opens is well formed.
Structure TextWithCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several);

// `answer`, after whatever reasoning the prompt leaves room for.
Structure AfterReasoning(ReasoningState reasoning, const CallFormat& format, Structure answer);

}  // namespace winnow
