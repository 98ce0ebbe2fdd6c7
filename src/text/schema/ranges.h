#pragma once

#include <algorithm>

#include "text/schema/pattern.h"

// Sets of characters.
namespace winnow {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

// Of ranges in any order.
inline Pattern::Ranges Complement(Pattern::Ranges ranges) {
  std::ranges::sort(ranges);
  Pattern::Ranges rest;
  char32_t next = 0;
  for (const auto& [first, last] : ranges) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) rest.emplace_back(next, kLastCharacter);
  return rest;
}

inline Pattern::Ranges Without(const Pattern::Ranges& ranges, const Pattern::Ranges& unwanted) {
  Pattern::Ranges rest = Complement(ranges);
  rest.insert(rest.end(), unwanted.begin(), unwanted.end());
  return Complement(std::move(rest));
}

inline bool Contains(const Pattern::Ranges& ranges, char32_t c) {
  const auto range = std::ranges::lower_bound(ranges, c, {}, &Pattern::Ranges::value_type::second);
  return range != ranges.end() && range->first <= c;
}

}  // namespace winnow
