#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace winnow {

inline constexpr char32_t kReplacementCharacter = 0xFFFD;
inline constexpr char kTextMark = '\xFF';  // Never in UTF-8, so no request can hold one. See Tokenizer::MarkAsText.

struct Utf8Character {
  enum class State : uint8_t { kValid, kInvalid, kCut };  // kCut: more bytes could still complete it.

  char32_t code_point;  // U+FFFD unless valid.
  size_t size;          // In bytes. If not valid, the longest run that a character could start with, and at least 1.
  State state;
};

// `bytes` must not be empty.
Utf8Character FirstCharacter(std::string_view bytes);

// Removes the first character from `bytes`, which must not be empty.
char32_t PopCharacter(std::string_view& bytes);

void AppendUtf8(char32_t code_point, std::string& text);

// The number of leading bytes that are valid UTF-8.
size_t ValidUtf8Size(std::string_view bytes);

// Appends `bytes` to `text` with U+FFFD for each invalid run, up to a cut last character, whose bytes it returns.
std::string_view AppendWholeCharacters(std::string_view bytes, std::string& text);

// `bytes` with U+FFFD for each invalid or cut run.
std::string ToValidUtf8(std::string_view bytes);

// Unicode normalisation form C of valid UTF-8.
std::string NormalizeNfc(std::string_view text);

}  // namespace winnow
