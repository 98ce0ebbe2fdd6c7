#include "server/generation/backlog.h"

namespace winnow {

Backlog::Share::Share(Backlog& backlog, size_t choices, size_t prompt_tokens, const char* field)
    : backlog_(backlog), choices_(choices), prompt_tokens_(prompt_tokens) {
  if (choices > kMaxChoices || prompt_tokens > kMaxPromptTokens) {
    throw FieldError(field,
                     "With n for each prompt, the request has {} choices with {} prompt tokens in all. The limits are "
                     "{} and {}: split it into several.",
                     choices, prompt_tokens, kMaxChoices, kMaxPromptTokens);
  }
  const std::scoped_lock lock(backlog.mutex_);
  if (backlog.choices_ + choices > kMaxChoices || backlog.prompt_tokens_ + prompt_tokens > kMaxPromptTokens) {
    throw Overloaded("The queue is full, with {} choices and {} prompt tokens. Try again later.", backlog.choices_,
                     backlog.prompt_tokens_);
  }
  backlog.choices_ += choices;
  backlog.prompt_tokens_ += prompt_tokens;
}

void Backlog::Share::EndChoice() {
  const std::scoped_lock lock(backlog_.mutex_);
  --backlog_.choices_;
  --choices_;
}

Backlog::Share::~Share() {
  const std::scoped_lock lock(backlog_.mutex_);
  backlog_.choices_ -= choices_;
  backlog_.prompt_tokens_ -= prompt_tokens_;
}

}  // namespace winnow
