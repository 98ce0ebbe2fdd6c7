#include "cli/flags/values.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

template <typename T>
std::optional<T> Parse(std::string_view text) {
  T value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

int64_t ParseSize(std::string_view text, double most) {
  constexpr std::string_view kSuffixes = "kKmMgGtT";
  const size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  const bool suffixed = suffix != std::string_view::npos;
  const size_t power = suffixed ? suffix / 2 + 1 : 0;
  const double number = Parse<double>(text.substr(0, text.size() - (suffixed ? 1 : 0))).value_or(0);
  const double size = std::round(number * std::pow(suffix % 2 == 0 ? 1000 : 1024, power));
  if (!(size >= 1) || (!suffixed && size != number)) {
    throw Error("must be a positive integer, such as 8000, 8k or 8K, not '{}'", text);
  }
  if (size > most) throw Error("must be at most {}, not '{}'", most, text);
  return static_cast<int64_t>(size);
}

}  // namespace

int ParseInt(std::string_view text, int least, int most) {
  const std::optional<int64_t> value = Parse<int64_t>(text);
  if (!value) throw Error("must be an integer, not '{}'", text);
  if (*value < least) throw Error("must be at least {}, not {}", least, *value);
  if (*value > most) throw Error("must be at most {}, not {}", most, *value);
  return static_cast<int>(*value);
}

uint64_t ParseUnsigned(std::string_view text) {
  const std::optional<uint64_t> value = Parse<uint64_t>(text);
  if (!value) throw Error("must be an integer from 0 up, not '{}'", text);
  return *value;
}

double ParseNumber(std::string_view text) {
  const std::optional<double> value = Parse<double>(text);
  if (!value || !std::isfinite(*value)) throw Error("must be a number, not '{}'", text);
  return *value;
}

int ParseCount(std::string_view text) { return static_cast<int>(ParseSize(text, std::numeric_limits<int>::max())); }

size_t ParseBytes(std::string_view text) { return ParseSize(text, 0x1p53); }

size_t ParseMemory(std::string_view text) {
  constexpr std::pair<std::string_view, double> kUnits[] = {{"GiB", 0x1p30}, {"GB", 1e9},  {"G", 0x1p30}, {"g", 1e9},
                                                            {"MiB", 0x1p20}, {"MB", 1e6},  {"M", 0x1p20}, {"m", 1e6},
                                                            {"TiB", 0x1p40}, {"TB", 1e12}, {"T", 0x1p40}, {"t", 1e12}};
  for (const auto& [unit, unit_bytes] : kUnits) {
    if (!text.ends_with(unit)) continue;
    const double bytes = Parse<double>(text.substr(0, text.size() - unit.size())).value_or(0) * unit_bytes;
    if (bytes >= 1 && bytes <= 0x1p48) return static_cast<size_t>(bytes);
  }
  throw Error("must give memory with its unit, such as 80GiB, 85GB or 81559MiB, not '{}'", text);
}

std::vector<std::string_view> SplitList(std::string_view text, char separator) {
  std::vector<std::string_view> items;
  for (size_t start = 0; start <= text.size(); start += items.back().size() + 1) {
    items.push_back(text.substr(start, text.find(separator, start) - start));
  }
  return items;
}

size_t ParseChoice(std::string_view text, std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, text);
  if (found == choices.end()) throw Error("must be {}; '{}' is not supported", fmt::join(choices, " or "), text);
  return found - choices.begin();
}

size_t ParseGibibytes(std::string_view text) {
  constexpr double kMost = 1 << 18;
  const double gibibytes = ParseNumber(text);
  if (gibibytes < 0 || gibibytes > kMost) throw Error("must be from 0 to {}, not {}", kMost, text);
  return static_cast<size_t>(gibibytes * (1 << 30));
}

}  // namespace winnow
