#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "text/tokenizer.h"

// Keeps what a conversation quotes from becoming control tokens in its prompt. See Tokenizer::MarkAsText.
namespace winnow {

// Every string in it, keys included.
void MarkAsText(const Tokenizer& tokenizer, Json& value);

// Which of the model's own markup its replies leave in their content, so that it comes back there.
struct MarkupInContent {
  bool opened_reasoning = false;  // A <think> at the start, and then the first </think>.
  bool reasoning = false;         // The first </think> in any case.
  bool calls = false;             // The tags of a whole call.
};

// An assistant's content, all but that markup.
std::string MarkReplyAsText(const Tokenizer& tokenizer, std::string_view content, MarkupInContent markup);

}  // namespace winnow
