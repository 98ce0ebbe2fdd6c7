#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Python's string operations, on UTF-8. A negative count means no limit.
namespace winnow::jinja {

enum class Side : uint8_t { kLeft, kRight, kBoth };
enum class Case : uint8_t { kLower, kUpper, kCapitalized };

std::vector<std::string_view> Characters(std::string_view text);
size_t CountCharacters(std::string_view text);

// Removes any of `characters`, or else white space.
std::string_view Strip(std::string_view text, Side side, std::optional<std::string_view> characters = std::nullopt);

// Splits at `separator`, or else at runs of white space, at most `count` times from the left or from the right.
std::vector<std::string_view> Split(std::string_view text, std::optional<std::string_view> separator, int64_t count,
                                    Side from);

std::vector<std::string_view> SplitLines(std::string_view text);
std::string Replace(std::string_view text, std::string_view from, std::string_view to, int64_t count);

// One character becomes one: of Python's special cases, such as final sigma, only that of ß is followed.
std::string ChangeCase(std::string_view text, Case target);

bool IsPrintable(char32_t character);

}  // namespace winnow::jinja
