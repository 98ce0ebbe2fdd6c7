#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace winnow::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,    // Outside any tag, with white space already trimmed.
    kSymbol,  // An operator, a bracket, or one of {{ }} {% %}.
    kName,
    kString,  // With its escapes resolved.
    kInteger,
    kFloat,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

// The tokens of `source` under trim_blocks and lstrip_blocks, the last being kEnd. Errors start with "line N: ".
std::vector<Token> Lex(std::string_view source);

}  // namespace winnow::jinja
