#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace winnow {

// The strings that a JSON schema's `pattern` allows, as a tree. XGrammar would match a pattern against the whole of a
// string's JSON text, where the schema means any part of its value. So patterns are read here and written anew.
struct Pattern {
  enum class Kind : uint8_t { kCharacter, kSequence, kChoice, kRepeat, kStart, kEnd };
  using Ranges = std::vector<std::pair<char32_t, char32_t>>;  // Inclusive, in order and apart.

  static constexpr int64_t kUnbounded = int64_t{1} << 30;

  // From ECMAScript's syntax. The result matches whole strings. Throws Error naming what no grammar can follow.
  static Pattern Parse(std::string_view source);

  // With only strings of so many characters, or nothing if none is found. Where several parts vary in length, each gets
  // a share of the bound, which also rules out some strings that would do.
  std::optional<Pattern> WithLength(int64_t least, int64_t most) const;

  // Each step takes one from `budget`. Throws Error if that runs out.
  bool Matches(std::string_view text, int64_t& budget) const;

  // XGrammar's regular expressions, for a JSON string with its quotes, and for text that nothing escapes with the
  // `closing_tag` that ends it. Both throw Error if a character cannot be written there.
  std::string ForJsonString() const;
  std::string ForRawText(std::string_view closing_tag) const;

  Kind kind = Kind::kSequence;
  Ranges characters;
  std::vector<Pattern> parts;  // A repeat has one.
  int64_t min_count = 0;
  int64_t max_count = 0;
};

}  // namespace winnow
