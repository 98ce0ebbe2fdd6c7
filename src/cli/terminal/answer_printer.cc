#include "cli/terminal/answer_printer.h"

#include <fmt/color.h>

#include <cstdio>
#include <regex>

#include "base/file.h"

namespace winnow {

std::string Printable(const std::string& text) {
  static const std::regex kControl("[\\x00-\\x08\\x0B-\\x1F\\x7F]|\xC2[\x80-\x9F]");
  return std::regex_replace(text, kControl, "\uFFFD");
}

void AnswerPrinter::Print(const AnswerPiece& piece) {
  if (on_terminal_) {
    if (!piece.reasoning.empty()) fmt::print(fmt::emphasis::faint, "{}", Printable(piece.reasoning));
    has_reasoned_ = has_reasoned_ || !piece.reasoning.empty();
    const bool starts_content = has_reasoned_ && content_.empty() && !piece.content.empty();
    fmt::print("{}{}", starts_content ? "\n\n" : "", Printable(piece.content));
  } else {
    fmt::print("{}", piece.text);
  }
  FlushStandardOutput();
  content_ += piece.content;
}

void AnswerPrinter::End(std::string_view report) const {
  fmt::print("\n");
  FlushStandardOutput();
  fmt::print(stderr, on_terminal_ && isatty(STDERR_FILENO) != 0 ? fmt::emphasis::faint : fmt::text_style(), "[{}]",
             report);
  fmt::print(stderr, "\n");
}

std::string DescribeSpeed(int64_t prompt_tokens, double prompt_seconds, int64_t tokens, double rate) {
  return fmt::format("{} prompt tokens in {:.1f} ms; {} tokens{}", prompt_tokens, prompt_seconds * 1e3, tokens,
                     rate > 0 ? fmt::format(" at {:.1f} tokens/s", rate) : "");
}

}  // namespace winnow
