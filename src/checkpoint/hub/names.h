#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

// The hub's names. Each becomes part of a path in the cache, so none is used unchecked.
namespace winnow::hub {

inline bool IsHex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

inline bool IsCommit(std::string_view text) { return IsHex(text, 40); }

// One part of a path, such as an owner, a model or an ETag.
inline bool IsPlainName(std::string_view text) {
  const auto is_word = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  };
  return !text.empty() && text.size() <= 128 && is_word(text.front()) && is_word(text.back()) &&
         std::ranges::all_of(text, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

// "owner/model", or "model" alone. The cache writes the slash as "--".
inline bool IsRepositoryId(std::string_view text) {
  if (text.find("--") != std::string_view::npos || text.find("..") != std::string_view::npos) return false;
  const size_t slash = text.find('/');
  return IsPlainName(text.substr(0, slash)) && (slash == std::string_view::npos || IsPlainName(text.substr(slash + 1)));
}

}  // namespace winnow::hub
