#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

// For names that protocols and settings accept in any case. Bytes beyond ASCII stay as they are.
namespace winnow {

inline std::string AsciiLower(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return result;
}

inline std::string AsciiUpper(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return result;
}

inline bool EqualButForCase(std::string_view a, std::string_view b) {
  return std::ranges::equal(a, b, [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

}  // namespace winnow
