#include "text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <new>
#include <string>

#include "base/error.h"
#include "text/unicode.h"

namespace winnow {
namespace {

std::string Pcre2Message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

std::string ToPcre2Dialect(std::string_view pattern) {
  std::string result;
  bool in_class = false;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' || pattern.starts_with("&&") ? 2 : 1);
    pattern.remove_prefix(item.size());
    const bool is_other_escape = item.size() == 2 && item.find_first_of("bBhHvwW") == 1;
    if (is_other_escape || (in_class && (item == "[" || item == "&&"))) {
      throw Error("'{}' {} is not supported", item, in_class ? "in a pattern's character class" : "in a pattern");
    }
    if (item == "[" || item == "]") in_class = item == "[";
    if (item == "\\s") {  // PCRE2's own \s also takes U+180E.
      result += "\\p{White_Space}";
    } else if (item == "\\S") {
      result += "\\P{White_Space}";
    } else {
      result += item;
    }
  }
  return result;
}

// The state of one thread's searches.
class Matcher {
 public:
  explicit Matcher(const pcre2_code* code) : code_(code) {
    if (!data_ || !context_) throw std::bad_alloc();
    pcre2_set_match_limit(context_.get(), UINT32_MAX);  // The default is passed by a long enough run of spaces.
  }

  // Finds the first match at or after byte `from`.
  bool Find(std::string_view text, size_t from) {
    // Without NO_UTF_CHECK, each call would check the whole rest of the text.
    const int result = pcre2_match(code_, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    if (result == PCRE2_ERROR_NOMATCH) return false;
    if (result < 0) throw Error("the tokenizer's pattern failed on this text: {}", Pcre2Message(result));
    return true;
  }

  size_t begin() const { return pcre2_get_ovector_pointer(data_.get())[0]; }
  size_t end() const { return pcre2_get_ovector_pointer(data_.get())[1]; }

 private:
  template <typename T>
  using Owner = std::unique_ptr<T, void (*)(T*)>;

  const pcre2_code* code_;
  Owner<pcre2_match_data> data_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owner<pcre2_match_context> context_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Splitter Splitter::FromRegex(std::string_view pattern) {
  return {ToPcre2Dialect(pattern), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

Splitter Splitter::FromLiteral(std::string_view text) { return {text, PCRE2_LITERAL}; }

Splitter::Splitter(std::string_view pattern, unsigned options) {
  int error = 0;
  size_t error_offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), options | PCRE2_UTF, &error,
                            &error_offset, nullptr),
              pcre2_code_free);
  if (!code_) throw Error("bad pattern '{}': {}", pattern, Pcre2Message(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where this fails, pcre2_match interprets the pattern.
}

std::vector<std::string_view> Splitter::Split(const std::vector<std::string_view>& texts) const {
  Matcher matcher(code_.get());
  std::vector<std::string_view> pieces;
  for (const std::string_view text : texts) {
    size_t piece_begin = 0;
    const auto cut_at = [&](size_t position) {
      if (position > piece_begin) pieces.push_back(text.substr(piece_begin, position - piece_begin));
      piece_begin = position;
    };
    for (size_t from = 0; from < text.size() && matcher.Find(text, from);) {
      cut_at(matcher.begin());
      cut_at(matcher.end());
      from = matcher.end();
      if (matcher.begin() == from && from < text.size()) from += FirstCharacter(text.substr(from)).size;
    }
    cut_at(text.size());
  }
  return pieces;
}

}  // namespace winnow
