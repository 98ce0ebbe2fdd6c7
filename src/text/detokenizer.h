#pragma once

#include <cstdint>
#include <string>

#include "text/tokenizer.h"

namespace winnow {

// Decodes one sequence a token at a time. Each piece is valid UTF-8, and together they equal Tokenizer::Decode.
class Detokenizer {
 public:
  // `tokenizer` must outlive this.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(&tokenizer), skip_special_tokens_(skip_special_tokens) {}

  // The text that `id` completes. The first bytes of a character wait for the rest.
  std::string Push(int32_t id);

  // Ends the sequence: U+FFFD if it stopped inside a character, else nothing.
  std::string Finish();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  std::string pending_;  // At most three bytes.
};

}  // namespace winnow
