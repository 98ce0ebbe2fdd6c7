#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"

namespace winnow {

using State = Utf8Character::State;

Utf8Character FirstCharacter(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {lead, 1, State::kValid};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacementCharacter, 1, State::kInvalid};

  // The second byte's range rules out overlong forms, surrogates and values above U+10FFFF.
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xF4) high = 0x8F;

  const size_t size = 2 + static_cast<size_t>(lead >= 0xE0) + static_cast<size_t>(lead >= 0xF0);
  char32_t code_point = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size()) return {kReplacementCharacter, i, State::kCut};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {kReplacementCharacter, i, State::kInvalid};
    code_point = (code_point << 6) | (byte & 0x3FU);
  }
  return {code_point, size, State::kValid};
}

char32_t PopCharacter(std::string_view& bytes) {
  const Utf8Character character = FirstCharacter(bytes);
  bytes.remove_prefix(character.size);
  return character.code_point;
}

void AppendUtf8(char32_t code_point, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code_point), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

size_t ValidUtf8Size(std::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size()) {
    const Utf8Character character = FirstCharacter(bytes.substr(size));
    if (character.state != State::kValid) break;
    size += character.size;
  }
  return size;
}

std::string_view AppendWholeCharacters(std::string_view bytes, std::string& text) {
  while (true) {
    const size_t valid = ValidUtf8Size(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty() || FirstCharacter(bytes).state == State::kCut) return bytes;
    AppendUtf8(PopCharacter(bytes), text);
  }
}

std::string ToValidUtf8(std::string_view bytes) {
  std::string text;
  if (!AppendWholeCharacters(bytes, text).empty()) AppendUtf8(kReplacementCharacter, text);
  return text;
}

std::string NormalizeNfc(std::string_view text) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

  std::vector<utf8proc_int32_t> code_points;
  while (!text.empty()) {
    std::array<utf8proc_int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto code_point = static_cast<utf8proc_int32_t>(PopCharacter(text));
    const auto count = utf8proc_decompose_char(code_point, parts.data(), parts.size(), kOptions, nullptr);
    WINNOW_CHECK(count >= 0 && count <= std::ssize(parts));
    code_points.insert(code_points.end(), parts.begin(), parts.begin() + count);
  }

  // utf8proc's own ordering of combining marks takes quadratic time on a long run of them.
  const auto combining_class = [](utf8proc_int32_t c) { return utf8proc_get_property(c)->combining_class; };
  for (auto begin = code_points.begin(); begin != code_points.end();) {
    const auto end = std::ranges::find(begin, code_points.end(), 0, combining_class);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
    begin = end == begin ? end + 1 : end;
  }

  code_points.resize(utf8proc_normalize_utf32(code_points.data(), std::ssize(code_points), kOptions));
  std::string normalized;
  for (const utf8proc_int32_t code_point : code_points) AppendUtf8(code_point, normalized);
  return normalized;
}

}  // namespace winnow
