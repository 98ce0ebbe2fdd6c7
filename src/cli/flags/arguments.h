#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace winnow {

// Goes before each value of a list. The parser would split "[a,b]" in two, and drop "[]".
inline constexpr char kListItemMark = ':';

enum class Arity : uint8_t { kSwitch, kValue, kList };
using FlagTable = std::map<std::string, Arity, std::less<>>;  // By long name, with its dashes.

// Rewrites vLLM's spellings as one command's plain long options, so that one parser checks them all: -tp, underscores,
// unique prefixes, dotted JSON and --config. Throws Error for a flag that the command lacks, without its value, which
// may be a key.
std::vector<std::string> PlainArguments(std::span<char* const> words, const FlagTable& flags);

}  // namespace winnow
