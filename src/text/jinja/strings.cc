#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace winnow::jinja {
namespace {

bool IsLineBreak(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

bool IsSpace(std::string_view character) {
  const char32_t c = FirstCharacter(character).code_point;
  return c == '\t' || c == 0x1F || IsLineBreak(c) ||
         utf8proc_category(static_cast<utf8proc_int32_t>(c)) == UTF8PROC_CATEGORY_ZS;
}

// The character at the left or right end of `text`, which is not empty.
std::string_view EndCharacter(std::string_view text, Side side) {
  if (side == Side::kLeft) return text.substr(0, FirstCharacter(text).size);
  size_t begin = text.size() - 1;
  while (begin > 0 && (text[begin] & 0xC0) == 0x80) --begin;
  return text.substr(begin);
}

// Removes `size` bytes from one end of `text` and returns them.
std::string_view Take(std::string_view& text, Side side, size_t size) {
  const std::string_view taken = text.substr(side == Side::kLeft ? 0 : text.size() - size, size);
  text = text.substr(side == Side::kLeft ? size : 0, text.size() - size);
  return taken;
}

template <typename Predicate>
std::string_view TakeWhile(std::string_view& text, Side side, Predicate predicate) {
  std::string_view rest = text;
  while (!rest.empty()) {
    const std::string_view character = EndCharacter(rest, side);
    SpendOnLooks(character.size());
    if (!predicate(character)) break;
    Take(rest, side, character.size());
  }
  return Take(text, side, text.size() - rest.size());
}

}  // namespace

std::vector<std::string_view> Characters(std::string_view text) {
  SpendOnBytes(text.size() * sizeof(std::string_view));
  std::vector<std::string_view> characters;
  while (!text.empty()) characters.push_back(Take(text, Side::kLeft, FirstCharacter(text).size));
  return characters;
}

size_t CountCharacters(std::string_view text) {
  SpendOnLooks(text.size());
  size_t count = 0;
  for (; !text.empty(); ++count) PopCharacter(text);
  return count;
}

std::string_view Strip(std::string_view text, Side side, std::optional<std::string_view> characters) {
  const auto is_stripped = [&](std::string_view character) {
    if (characters) SpendOnBytes(characters->size());
    return characters ? characters->find(character) != std::string_view::npos : IsSpace(character);
  };
  if (side != Side::kRight) TakeWhile(text, Side::kLeft, is_stripped);
  if (side != Side::kLeft) TakeWhile(text, Side::kRight, is_stripped);
  return text;
}

std::vector<std::string_view> Split(std::string_view text, std::optional<std::string_view> separator, int64_t count,
                                    Side from) {
  std::vector<std::string_view> parts;
  if (separator) {
    if (separator->empty()) throw Error("cannot split at an empty separator");
    SpendOnSearch(text, *separator);
    while (std::ssize(parts) != count) {
      SpendSteps(1);
      const size_t found = from == Side::kLeft ? text.find(*separator) : text.rfind(*separator);
      if (found == std::string_view::npos) break;
      parts.push_back(Take(text, from, from == Side::kLeft ? found : text.size() - found - separator->size()));
      Take(text, from, separator->size());
    }
    parts.push_back(text);
  } else {
    for (text = Strip(text, from); !text.empty(); text = Strip(text, from)) {
      const bool is_last = std::ssize(parts) == count;
      parts.push_back(TakeWhile(text, from, [&](std::string_view c) { return is_last || !IsSpace(c); }));
    }
  }
  if (from == Side::kRight) std::ranges::reverse(parts);
  return parts;
}

std::vector<std::string_view> SplitLines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    SpendSteps(1);
    lines.push_back(TakeWhile(text, Side::kLeft, [](std::string_view c) { return !IsLineBreak(PopCharacter(c)); }));
    if (text.starts_with("\r\n")) text.remove_prefix(1);
    if (!text.empty()) PopCharacter(text);
  }
  return lines;
}

std::string Replace(std::string_view text, std::string_view from, std::string_view to, int64_t count) {
  SpendOnSearch(text, from);
  std::string result;
  for (int64_t done = 0; done != count; ++done) {
    const size_t found = text.find(from);
    if (found == std::string_view::npos) break;
    result += text.substr(0, found);
    Append(to, result);
    text.remove_prefix(found + from.size());
    if (text.empty()) break;
    if (from.empty()) result += Take(text, Side::kLeft, FirstCharacter(text).size);
  }
  return result.append(text);
}

std::string ChangeCase(std::string_view text, Case target) {
  SpendOnLooks(text.size());
  std::string result;
  while (!text.empty()) {
    const auto character = static_cast<utf8proc_int32_t>(PopCharacter(text));
    if (target == Case::kLower || (target == Case::kCapitalized && !result.empty())) {
      AppendUtf8(utf8proc_tolower(character), result);
    } else if (character == U'ß') {
      result += target == Case::kUpper ? "SS" : "Ss";
    } else {
      AppendUtf8(target == Case::kUpper ? utf8proc_toupper(character) : utf8proc_totitle(character), result);
    }
  }
  return result;
}

bool IsPrintable(char32_t character) {
  const char major_category = utf8proc_category_string(static_cast<utf8proc_int32_t>(character))[0];
  return character == ' ' || (major_category != 'C' && major_category != 'Z');
}

}  // namespace winnow::jinja
