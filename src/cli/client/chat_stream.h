#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cli/terminal/answer_printer.h"

namespace winnow {

// Reads a streamed chat completion, as winnow, vLLM and llama.cpp write it.
class ChatStream {
 public:
  // Throws Error if the server reports one, or sends no such stream.
  std::vector<AnswerPiece> Push(std::string_view bytes);

  bool has_ended() const { return has_ended_; }
  int64_t prompt_tokens() const { return prompt_tokens_; }
  int64_t completion_tokens() const { return completion_tokens_; }

 private:
  AnswerPiece Read(std::string_view data);

  std::string line_;  // Unfinished.
  bool in_reasoning_ = false;
  bool has_ended_ = false;
  int64_t prompt_tokens_ = 0;
  int64_t completion_tokens_ = 0;
};

}  // namespace winnow
