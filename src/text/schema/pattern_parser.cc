#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/schema/ranges.h"
#include "text/unicode.h"

namespace winnow {
namespace {

using enum Pattern::Kind;
using Ranges = Pattern::Ranges;

constexpr int kMaxDepth = 64;

Pattern Character(Ranges ranges) { return {.kind = kCharacter, .characters = std::move(ranges)}; }

Pattern Repeat(Pattern part, int64_t least, int64_t most) {
  Pattern repeat{.kind = kRepeat, .min_count = least, .max_count = most};
  repeat.parts.push_back(std::move(part));
  return repeat;
}

// Validators differ on what is space. So only ASCII's counts as space, and whatever any of them names is not \S.
Ranges NamedClass(char32_t letter, bool wide) {
  if (letter == 'd') return {{'0', '9'}};
  if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (!wide) return {{'\t', '\r'}, {' ', ' '}};
  return {{'\t', '\r'},     {0x1C, ' '},      {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

class Parser {
 public:
  explicit Parser(std::string_view source) : rest_(source) {}

  Pattern Whole() {
    Pattern pattern = Choice(0);
    if (!rest_.empty()) throw Error("a parenthesis that closes nothing");
    return pattern;
  }

 private:
  bool Take(std::string_view text) {
    const bool is_next = rest_.starts_with(text);
    if (is_next) rest_.remove_prefix(text.size());
    return is_next;
  }

  char32_t Next() {
    if (rest_.empty()) throw Error("a bracket, parenthesis or escape that is not closed");
    return PopCharacter(rest_);
  }

  Pattern Choice(int depth) {
    Pattern choice{.kind = kChoice};
    do {
      Pattern& sequence = choice.parts.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') sequence.parts.push_back(Repeated(depth));
    } while (Take("|"));
    return choice;
  }

  Pattern Repeated(int depth) {
    Pattern pattern = Atom(depth);
    for (;; ++depth) {
      if (depth > kMaxDepth) throw Error("groups or repeats that are nested too deep");
      const auto counts = Counts();
      if (!counts) return pattern;
      Take("?");  // Laziness changes no match.
      pattern = Repeat(std::move(pattern), counts->first, counts->second);
    }
  }

  std::optional<std::pair<int64_t, int64_t>> Counts() {
    if (Take("*")) return {{0, Pattern::kUnbounded}};
    if (Take("+")) return {{1, Pattern::kUnbounded}};
    if (Take("?")) return {{0, 1}};
    const std::string_view start = rest_;
    if (const auto least = Take("{") ? Number(10, rest_.size()) : std::nullopt) {
      const int64_t most = Take(",") ? Number(10, rest_.size()).value_or(Pattern::kUnbounded) : *least;
      if (most < *least) throw Error("a repeat whose counts are out of order");
      if (Take("}")) return {{std::min(*least, Pattern::kUnbounded), std::min(most, Pattern::kUnbounded)}};
    }
    rest_ = start;  // Such a brace stands for itself.
    return std::nullopt;
  }

  std::optional<int64_t> Number(int base, size_t most_digits) {
    uint32_t value = 0;
    const std::string_view digits = rest_.substr(0, most_digits);
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
    if (error != std::errc()) return std::nullopt;
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  Pattern Atom(int depth) {
    if (depth > kMaxDepth) throw Error("groups or repeats that are nested too deep");
    if (Take("^") || Take("\\A")) return {.kind = kStart};
    if (Take("$") || Take("\\z") || Take("\\Z")) return {.kind = kEnd};
    if (Take(".")) return Character(Complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (Take("[")) return Character(Class());
    if (!Take("(")) return Character(Member(/*in_class=*/false, /*negated=*/false));
    if (Take("?=") || Take("?!") || Take("?<=") || Take("?<!")) throw Error("a lookahead or lookbehind");
    if (Take("?<") || Take("?P<")) {
      while (Next() != '>') continue;
    } else if (!Take("?:") && Take("?")) {
      throw Error("flags");
    }
    Pattern group = Choice(depth + 1);
    Next();
    return group;
  }

  Ranges Class() {
    const bool negated = Take("^");
    const auto is_single = [](const Ranges& ranges) {
      return ranges.size() == 1 && ranges[0].first == ranges[0].second;
    };
    Ranges all;
    while (!Take("]")) {
      Ranges member = Member(/*in_class=*/true, negated);
      if (is_single(member) && !rest_.starts_with("-]") && Take("-")) {
        const Ranges last = Member(/*in_class=*/true, negated);
        if (!is_single(last) || last[0].first < member[0].first) throw Error("a range that is out of order");
        member[0].second = last[0].first;
      }
      all.insert(all.end(), member.begin(), member.end());
    }
    return negated ? Complement(all) : Complement(Complement(all));
  }

  // One character, or a class that an escape names.
  Ranges Member(bool in_class, bool negated) {
    const auto only = [](char32_t c) { return Ranges{{c, c}}; };
    const char32_t first = Next();
    if (first != '\\') return only(first);
    const char32_t c = Next();
    if (c == 'd' || c == 'w' || c == 's') return NamedClass(c, negated);
    if (c == 'D' || c == 'W' || c == 'S') return Complement(NamedClass(c - 'A' + 'a', !negated));
    if (c == 'x' || c == 'u') return only(CodePoint(c == 'x' ? 2 : 4));
    constexpr std::u32string_view kControls = U"tnvfr";
    if (const size_t place = kControls.find(c); place != kControls.npos) return only('\t' + place);
    if (c == '0' || (c == 'b' && in_class)) return only(c == '0' ? '\0' : '\b');
    if (Contains(NamedClass('w', false), c) && c != '_') throw Error("the escape \\{}", static_cast<char>(c));
    return only(c);
  }

  char32_t CodePoint(size_t digits) {
    const bool braced = Take("{");
    const std::optional<int64_t> value = Number(16, braced ? rest_.size() : digits);
    if (!value || *value > kLastCharacter || (braced && !Take("}"))) throw Error("a bad hexadecimal escape");
    return static_cast<char32_t>(*value);
  }

  std::string_view rest_;
};

bool HasAnchor(const Pattern& pattern, Pattern::Kind anchor) {
  const auto has_it = [&](const Pattern& part) { return HasAnchor(part, anchor); };
  return pattern.kind == anchor || std::ranges::any_of(pattern.parts, has_it);
}

// Takes the anchor off that end, or else lets any text stand there.
void Anchor(Pattern& pattern, Pattern::Kind anchor) {
  if (pattern.kind == anchor) {
    pattern = {};
  } else if (!HasAnchor(pattern, anchor)) {
    Pattern padded{.parts = {Repeat(Character({{0, kLastCharacter}}), 0, Pattern::kUnbounded)}};
    padded.parts.insert(anchor == kStart ? padded.parts.end() : padded.parts.begin(), std::move(pattern));
    pattern = std::move(padded);
  } else if (pattern.kind == kChoice) {
    for (Pattern& part : pattern.parts) Anchor(part, anchor);
  } else if (pattern.kind == kSequence) {
    Anchor(anchor == kStart ? pattern.parts.front() : pattern.parts.back(), anchor);
  }
}

}  // namespace

Pattern Pattern::Parse(std::string_view source) {
  Pattern pattern = Parser(source).Whole();
  for (const Kind anchor : {kStart, kEnd}) {
    Anchor(pattern, anchor);
    if (HasAnchor(pattern, anchor)) throw Error("an anchor that is not at its start or end");
  }
  return pattern;
}

}  // namespace winnow
