#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/jinja/lexer.h"

namespace winnow::jinja {

// The parsers' position in a template. A word is a symbol or a name, never a string that spells one.
class TokenStream {
 public:
  explicit TokenStream(const std::vector<Token>& tokens) : tokens_(tokens) {}

  const Token& Peek(size_t ahead = 0) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }
  int line() const { return Peek().line; }

  const Token& Take() {
    const Token& token = Peek();
    ++position_;
    return token;
  }

  bool IsAt(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == Token::Kind::kSymbol || token.kind == Token::Kind::kName) && token.text == word;
  }

  bool Accept(std::string_view word) {
    const bool found = IsAt(word);
    if (found) ++position_;
    return found;
  }

  void Expect(std::string_view word) {
    if (!Accept(word)) FailExpecting(fmt::format("'{}'", word));
  }

  const std::string& ExpectName() {
    if (Peek().kind != Token::Kind::kName) FailExpecting("a name");
    return Take().text;
  }

  // Calls `read_item` for each item of a list with commas, and takes the `closing` bracket.
  template <typename ReadItem>
  void ReadItems(std::string_view closing, ReadItem read_item) {
    while (!IsAt(closing)) {
      read_item();
      if (!Accept(",")) break;
    }
    Expect(closing);
  }

  [[noreturn]] void FailExpecting(std::string_view expected) const {
    if (Peek().kind == Token::Kind::kEnd) throw Error("expected {}, found the end of the template", expected);
    throw Error("expected {}, found '{}'", expected, Peek().text);
  }

 private:
  const std::vector<Token>& tokens_;
  size_t position_ = 0;
};

}  // namespace winnow::jinja
