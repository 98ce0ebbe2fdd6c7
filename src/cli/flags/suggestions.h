#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

// What a user may have meant by a word that is no command or flag.
namespace winnow {

// The known word of which it looks like a typo.
std::optional<std::string> NearestWord(std::string_view word, std::span<const std::string> known);

// If it is one of llama.cpp's common flags, a sentence on what to do instead.
std::optional<std::string_view> AdviceForLlamaCpp(std::string_view flag);

}  // namespace winnow
