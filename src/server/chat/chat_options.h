#pragma once

#include <cstdint>
#include <optional>

#include "text/reply/call_reader.h"

namespace winnow {

enum class TokenizerMode : uint8_t { kAuto, kHf, kDeepSeekV32 };

// The flags on how conversations are written and replies read. What is unset follows the model.
struct ChatOptions {
  TokenizerMode tokenizer_mode = TokenizerMode::kAuto;
  std::optional<bool> content_as_parts;
  bool trust_control_tokens = false;  // In the text of users and tools.
  bool exclude_tools_when_tool_choice_none = false;

  std::optional<bool> parse_reasoning;
  std::optional<CallFormat> call_format;  // An empty one leaves calls in the content.
  bool enable_auto_tool_choice = true;
};

}  // namespace winnow
