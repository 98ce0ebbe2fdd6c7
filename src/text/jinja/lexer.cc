#include "text/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace winnow::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kNameCharacters = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

// Longer symbols come before their prefixes.
constexpr std::array<std::string_view, 25> kSymbols = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*",
                                                       "/",  "%",  "~",  "(",  ")",  "[",  "]", "{", "}",
                                                       "<",  ">",  "=",  ".",  ":",  "|",  ","};

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(Replace(Replace(source, "\r\n", "\n", -1), "\r", "\n", -1)) {
    if (source_.ends_with('\n')) source_.pop_back();
  }

  std::vector<Token> Run() {
    while (!Rest().empty()) {
      LexText();
      if (Accept("{#")) {
        SkipComment();
      } else if (!Rest().empty()) {
        LexTag();
      }
    }
    Emit(Token::Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  std::string_view Rest() const { return std::string_view(source_).substr(position_); }
  bool IsDigitAt(size_t offset) const { return offset < Rest().size() && kDigits.find(Rest()[offset]) != kNowhere; }
  void Emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  [[noreturn]] void Fail(std::string_view message) const { throw Error("line {}: {}", line_, message); }

  std::string_view Take(size_t size) {
    const std::string_view taken = Rest().substr(0, size);
    position_ += taken.size();
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  std::string_view TakeRun(std::string_view characters) { return Take(Rest().find_first_not_of(characters)); }
  bool Accept(std::string_view text) { return Rest().starts_with(text) && !Take(text.size()).empty(); }
  void SkipSpace() { Take(Rest().size() - Strip(Rest(), Side::kLeft).size()); }

  // Takes the text up to the next tag or comment, less the white space that its opening strips.
  void LexText() {
    const auto opens_tag = [](char first, char second) {
      return first == '{' && (second == '{' || second == '%' || second == '#');
    };
    const bool starts_line = position_ == 0 || source_[position_ - 1] == '\n';
    const std::string_view rest = Rest();
    std::string_view text = Take(std::ranges::adjacent_find(rest, opens_tag) - rest.begin());
    const std::string_view opening = Rest().substr(0, 3);
    if (opening.ends_with('-')) {
      text = Strip(text, Side::kRight);
    } else if (!opening.empty() && !opening.starts_with("{{") && !opening.ends_with('+')) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && Strip(text.substr(last_line), Side::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) Emit(Token::Kind::kText, text);
  }

  void SkipOpeningSign() {
    if (!Accept("-")) Accept("+");
  }

  // Takes `closing`, with its sign and the white space that it strips, if it comes next.
  bool AcceptClosing(std::string_view closing) {
    const bool is_block = closing != "}}";
    const bool signed_closing = Rest().size() > 2 && Rest().substr(1).starts_with(closing);
    if (signed_closing && Accept("-")) {
      Accept(closing);
      SkipSpace();
      return true;
    }
    const bool keeps_newline = !is_block || (signed_closing && Accept("+"));
    if (!Accept(closing)) return false;
    if (!keeps_newline) Accept("\n");
    return true;
  }

  void SkipComment() {
    SkipOpeningSign();
    if (Rest().find("#}") == kNowhere) Fail("a comment is not closed");
    while (!AcceptClosing("#}")) Take(1);
  }

  void LexTag() {
    const std::string_view opening = Take(2);
    const std::string_view closing = opening == "{{" ? "}}" : "%}";
    const int first_line = line_;
    Emit(Token::Kind::kSymbol, opening);
    SkipOpeningSign();
    int open_braces = 0;  // Inside a mapping, }} does not close the tag.
    while (true) {
      SkipSpace();
      if (const int line = line_; open_braces <= 0 && AcceptClosing(closing)) {
        tokens_.push_back({Token::Kind::kSymbol, std::string(closing), line});
        return;
      }
      if (Rest().empty()) throw Error("line {}: '{}' is not closed", first_line, opening);
      open_braces += static_cast<int>(Rest()[0] == '{') - static_cast<int>(Rest()[0] == '}');
      LexToken();
    }
  }

  void LexToken() {
    const char first = Rest()[0];
    if (IsDigitAt(0)) {
      LexNumber();
    } else if (kNameCharacters.find(first) != kNowhere) {
      Emit(Token::Kind::kName, TakeRun(kNameCharacters));
    } else if (first == '"' || first == '\'') {
      LexString();
    } else {
      const auto symbol = std::ranges::find_if(kSymbols, [&](std::string_view s) { return Rest().starts_with(s); });
      if (symbol == kSymbols.end()) Fail(fmt::format("unexpected '{}'", Rest().substr(0, FirstCharacter(Rest()).size)));
      Emit(Token::Kind::kSymbol, Take(symbol->size()));
    }
  }

  void LexNumber() {
    const bool is_index = source_[position_ - 1] == '.';  // As in content.0.1, which has no fraction.
    std::string text(TakeRun(kDigits));
    const size_t integer_size = text.size();
    const auto take_part = [&](std::string_view marker) {
      if (is_index || !Rest().starts_with(marker) || !IsDigitAt(marker.size())) return false;
      text += Take(marker.size());
      text += TakeRun(kDigits);
      return true;
    };
    take_part(".");
    for (const char* marker : {"e", "e+", "e-", "E", "E+", "E-"}) {
      if (take_part(marker)) break;
    }
    Emit(text.size() == integer_size ? Token::Kind::kInteger : Token::Kind::kFloat, text);
  }

  void LexString() {
    const int first_line = line_;
    const std::string_view quote = Take(1);
    std::string text;
    while (!Accept(quote)) {
      if (Rest().empty()) throw Error("line {}: a string is not closed", first_line);
      if (Accept("\\")) {
        AppendEscape(text);
      } else {
        text += Take(1);
      }
    }
    tokens_.push_back({Token::Kind::kString, std::move(text), first_line});
  }

  // Resolves what follows a backslash, as Python does.
  void AppendEscape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (Rest().empty() || Accept("\n")) return;
    const char letter = Rest()[0];
    if (kLetters.find(letter) != kNowhere) {
      text += kMeanings[kLetters.find(Take(1))];
    } else if (letter >= '0' && letter <= '7') {
      AppendCodePoint(std::min({size_t{3}, Rest().size(), Rest().find_first_not_of("01234567")}), 8, text);
    } else if (const size_t index = std::string_view("xuU").find(letter); index != kNowhere) {
      Take(1);
      AppendCodePoint(size_t{2} << index, 16, text);
    } else if (letter == 'N') {
      Fail("the escape \\N is not supported");
    } else {
      text += '\\';
    }
  }

  void AppendCodePoint(size_t digit_count, int base, std::string& text) {
    const std::string_view digits = Take(digit_count);
    uint32_t code_point = 0;
    const bool is_whole = std::from_chars(digits.begin(), digits.end(), code_point, base).ptr == digits.end();
    const bool is_surrogate = code_point >= 0xD800 && code_point < 0xE000;
    if (digits.size() < digit_count || !is_whole || is_surrogate || code_point > 0x10FFFF) {
      Fail("an escape in a string is not a character");
    }
    AppendUtf8(code_point, text);
  }

  std::string source_;
  size_t position_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Lex(std::string_view source) { return Lexer(source).Run(); }

}  // namespace winnow::jinja
