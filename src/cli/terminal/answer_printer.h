#pragma once

#include <unistd.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace winnow {

// Without the control characters by which a model or a server could command the terminal.
std::string Printable(const std::string& text);

// What an answer has gained.
struct AnswerPiece {
  std::string text;  // As the model wrote it, with its tags.
  std::string reasoning;
  std::string content;
};

// Streams one answer to standard output. A pipe gets the text. A terminal gets the reasoning dimmed and then the
// content, without any control character by which a model could command it.
class AnswerPrinter {
 public:
  AnswerPrinter() = default;
  AnswerPrinter(const AnswerPrinter&) = delete;
  AnswerPrinter& operator=(const AnswerPrinter&) = delete;

  void Print(const AnswerPiece& piece);
  // Ends the line, and reports on standard error.
  void End(std::string_view report) const;

  const std::string& content() const { return content_; }

 private:
  const bool on_terminal_ = isatty(STDOUT_FILENO) != 0;
  bool has_reasoned_ = false;
  std::string content_;
};

// A report for End. The rate is of the tokens after the first ones, and is left out unless it is positive.
std::string DescribeSpeed(int64_t prompt_tokens, double prompt_seconds, int64_t tokens, double rate);

}  // namespace winnow
