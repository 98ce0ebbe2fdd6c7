#include "text/schema/pattern.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/numeric.h"
#include "text/schema/ranges.h"
#include "text/unicode.h"

namespace winnow {
namespace {

using enum Pattern::Kind;
using Ranges = Pattern::Ranges;
constexpr int64_t kUnbounded = Pattern::kUnbounded;

struct Length {
  int64_t least = 0;
  int64_t most = 0;
};

Length LengthOf(const Pattern& pattern) {
  if (pattern.kind == kCharacter) return {1, 1};
  Length all = {pattern.kind == kChoice ? kUnbounded : 0, 0};
  for (const Pattern& part : pattern.parts) {
    const auto [least, most] = LengthOf(part);
    if (pattern.kind == kChoice) all = {std::min(all.least, least), std::max(all.most, most)};
    if (pattern.kind == kSequence) all = {all.least + least, all.most + most};
    if (pattern.kind == kRepeat) all = {least * pattern.min_count, most * pattern.max_count};
  }
  return {std::min(all.least, kUnbounded), std::min(all.most, kUnbounded)};
}

// The last parts make up the least length. Then the parts share what is left of the most, the modest ones first.
std::vector<Length> ShareLength(const std::vector<Pattern>& parts, Length whole) {
  std::vector<Length> shares(parts.size());
  std::ranges::transform(parts, shares.begin(), LengthOf);
  int64_t used =
      std::transform_reduce(shares.begin(), shares.end(), int64_t{0}, std::plus(), std::mem_fn(&Length::least));
  for (auto share = shares.rbegin(); share != shares.rend() && used < whole.least; ++share) {
    const int64_t more = std::min(whole.least - used, share->most - share->least);
    share->least += more;
    used += more;
  }
  if (whole.most == kUnbounded) return shares;
  std::vector<Length*> by_appetite;
  by_appetite.reserve(shares.size());
  for (Length& share : shares) by_appetite.push_back(&share);
  std::ranges::stable_sort(by_appetite, {}, [](const Length* share) { return share->most - share->least; });
  for (int64_t left = std::ssize(shares); Length * share : by_appetite) {
    share->most = std::min(share->most, share->least + (whole.most - used) / left--);
    used += share->most - share->least;
  }
  return shares;
}

std::optional<Pattern> RepeatWithLength(Pattern repeat, Length whole) {
  const Length part = LengthOf(repeat.parts[0]);
  if (whole.most < kUnbounded) {
    repeat.max_count = std::min(repeat.max_count, whole.most / std::max<int64_t>(part.least, 1));
    // Of a part that varies in length, as many as each may be long.
    const auto balanced =
        std::max<int64_t>(whole.most / std::max<int64_t>(part.most, 1), std::llround(std::sqrt(whole.most)));
    repeat.max_count = std::min(repeat.max_count, std::max(repeat.min_count, balanced));
  }
  if (repeat.max_count == 0) return whole.least == 0 ? std::optional(Pattern{}) : std::nullopt;
  const int64_t each = std::min(part.most, whole.most < kUnbounded ? whole.most / repeat.max_count : kUnbounded);
  if (each > 0) repeat.min_count = std::max(repeat.min_count, CeilDiv(whole.least, each));
  if (repeat.min_count > repeat.max_count) return std::nullopt;
  std::optional<Pattern> fitted =
      repeat.parts[0].WithLength(CeilDiv(whole.least, std::max<int64_t>(repeat.min_count, 1)), each);
  if (!fitted) return std::nullopt;
  repeat.parts[0] = std::move(*fitted);
  return repeat;
}

using Places = std::set<size_t>;

// Where a match that starts at one of `starts` may end.
Places Advance(const Pattern& pattern, std::u32string_view text, Places starts, int64_t& budget) {
  budget -= 1 + std::ssize(starts);
  if (budget < 0) throw Error("too much work in matching a pattern");
  Places ends;
  if (pattern.kind == kCharacter) {
    for (const size_t at : starts) {
      if (at < text.size() && Contains(pattern.characters, text[at])) ends.insert(at + 1);
    }
  } else if (pattern.kind == kChoice) {
    for (const Pattern& part : pattern.parts) ends.merge(Advance(part, text, starts, budget));
  } else if (pattern.kind == kSequence) {
    for (const Pattern& part : pattern.parts) starts = Advance(part, text, std::move(starts), budget);
    return starts;
  } else {
    for (int64_t count = 0; !starts.empty(); ++count) {
      if (count >= pattern.min_count) std::erase_if(starts, [&](size_t at) { return !ends.insert(at).second; });
      if (count == pattern.max_count) break;
      starts = Advance(pattern.parts[0], text, std::move(starts), budget);
    }
  }
  return ends;
}

std::string PrintClass(const Ranges& ranges) {
  const auto escaped = [](uint32_t c) { return fmt::format("\\u{{{:X}}}", c); };
  std::string text = "[";
  for (const auto& [first, last] : ranges)
    text += first == last ? escaped(first) : escaped(first) + '-' + escaped(last);
  return text + ']';
}

// One character of these, or else one of the `others`.
std::string PrintChoice(const Ranges& ranges, std::vector<std::string> others = {}) {
  const Ranges writable = Without(ranges, {{0xD800, 0xDFFF}});
  if (!writable.empty()) others.insert(others.begin(), PrintClass(writable));
  if (others.empty()) throw Error("a character that cannot be written");
  return others.size() == 1 && !writable.empty() ? others[0] : fmt::format("({})", fmt::join(others, "|"));
}

std::string PrintRepeat(const std::string& unit, int64_t least, int64_t most) {
  if (unit.empty() || (least == 1 && most == 1)) return unit;
  // XGrammar builds a wrong automaton for some {n,}, and follows the others slowly.
  constexpr int64_t kLargestCount = 999'999'999;
  if (most == kUnbounded && least <= 1) return fmt::format("({}{})", unit, least == 0 ? '*' : '+');
  return fmt::format("({}{{{},{}}})", unit, std::min(least, kLargestCount), std::min(most, kLargestCount));
}

// `run` writes so many characters of one class.
std::string Print(const Pattern& pattern, const std::function<std::string(const Ranges&, Length)>& run) {
  if (pattern.kind == kCharacter) return run(pattern.characters, {1, 1});
  if (pattern.kind == kRepeat) {
    const Pattern& part = pattern.parts[0];
    if (part.kind == kCharacter) return run(part.characters, {pattern.min_count, pattern.max_count});
    return PrintRepeat(Print(part, run), pattern.min_count, pattern.max_count);
  }
  std::vector<std::string> parts;
  bool may_be_empty = false;
  for (const Pattern& part : pattern.parts) {
    if (!parts.emplace_back(Print(part, run)).empty()) continue;
    parts.pop_back();
    may_be_empty = pattern.kind == kChoice;
  }
  if (parts.empty() || (parts.size() == 1 && !may_be_empty)) return parts.empty() ? "" : parts[0];
  return fmt::format(fmt::runtime(may_be_empty ? "(({})?)" : "({})"),
                     fmt::join(parts, pattern.kind == kChoice ? "|" : ""));
}

}  // namespace

std::optional<Pattern> Pattern::WithLength(int64_t least, int64_t most) const {
  const Length own = LengthOf(*this);
  if (own.least >= least && own.most <= most) return *this;
  if (own.least > most || own.most < least || least > most) return std::nullopt;
  if (kind == kRepeat) return RepeatWithLength(*this, {least, most});

  const auto shares =
      kind == kChoice ? std::vector(parts.size(), Length{least, most}) : ShareLength(parts, {least, most});
  Pattern fitted{.kind = kind};
  for (size_t i = 0; i < parts.size(); ++i) {
    std::optional<Pattern> part = parts[i].WithLength(shares[i].least, shares[i].most);
    if (part) fitted.parts.push_back(std::move(*part));
    if (!part && kind == kSequence) return std::nullopt;
  }
  return fitted.parts.empty() ? std::nullopt : std::optional(std::move(fitted));
}

bool Pattern::Matches(std::string_view text, int64_t& budget) const {
  std::u32string wide;
  while (!text.empty()) wide += PopCharacter(text);
  return Advance(*this, wide, {0}, budget).contains(wide.size());
}

std::string Pattern::ForJsonString() const {
  const std::string regex = Print(*this, [](const Ranges& ranges, Length length) {
    constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
    constexpr std::string_view kLetters = "\"\\bfnrt";
    Ranges letters;
    for (size_t i = 0; i < kEscaped.size(); ++i) {
      if (Contains(ranges, kEscaped[i])) letters.emplace_back(kLetters[i], kLetters[i]);
    }
    const Ranges plain = Without(ranges, {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
    const std::string one = letters.empty() ? PrintChoice(plain) : PrintChoice(plain, {"\\\\" + PrintClass(letters)});
    return PrintRepeat(one, length.least, length.most);
  });
  return fmt::format("(?#json)\"{}\"", regex);  // See cmake/xgrammar_patches.cmake.
}

// No match may hold the closing tag, or the parser would end it there while the grammar went on. So where a class could
// spell it, a "<" comes only in a piece of up to four characters that departs from the tag.
std::string Pattern::ForRawText(std::string_view closing_tag) const {
  constexpr int kPieceLength = 4;
  std::u32string tag;
  while (!closing_tag.empty()) tag += PopCharacter(closing_tag);
  std::string regex = Print(*this, [&](const Ranges& ranges, Length length) {
    const auto [least, most] = length;
    if (!std::ranges::all_of(tag, [&](char32_t c) { return Contains(ranges, c); })) {
      return PrintRepeat(PrintChoice(ranges), least, most);
    }
    const auto but = [&](char32_t c) { return PrintChoice(Without(ranges, {{'<', '<'}, {c, c}})); };
    const std::string rest =
        fmt::format("({}|/{}|/{}{})", but('/'), but(tag[2]), PrintClass({{tag[2], tag[2]}}), but(tag[3]));
    if (most == kUnbounded) return PrintRepeat(fmt::format("({}|<+{})", but('<'), rest), least, most);
    std::string plain = PrintRepeat(but('<'), least, most);
    if (most / kPieceLength < std::max<int64_t>(least, 1)) return plain;
    return fmt::format("({}|{})", plain,
                       PrintRepeat(fmt::format("({}|<{})", but('<'), rest), least, most / kPieceLength));
  });
  for (const char32_t c : tag) regex += PrintClass({{c, c}});
  return regex;
}

}  // namespace winnow
