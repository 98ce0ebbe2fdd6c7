#include "text/schema/scalars.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "text/schema/known_patterns.h"
#include "text/unicode.h"

namespace winnow {
namespace {

// The tightest of the terms' bounds on one side. `sign` is 1 for the lower, and -1 for the upper.
struct Bound {
  Bound(const Conjunction& terms, const char* inclusive, const char* exclusive, int its_sign) : sign(its_sign) {
    for (const Term& term : terms) {
      const Schema* strict = term.Find(exclusive);
      Tighten(term.Find(inclusive), strict != nullptr && *strict == true);  // Draft 4 has a flag.
      Tighten(strict, true);
    }
  }

  void Tighten(const Schema* given, bool excludes) {
    if (given == nullptr || !given->is_number()) return;
    const long double limit =
        given->is_number_integer() && !given->is_number_unsigned() ? given->get<int64_t>() : given->get<long double>();
    if (value && (sign * limit < sign * *value || (limit == *value && !excludes))) return;
    value = limit;
    is_exclusive = excludes;
  }

  bool Allows(long double x) const { return !value || sign * x > sign * *value || (x == *value && !is_exclusive); }

  // The outermost integer that it allows, as far as 64 bits reach.
  int64_t Integer() const {
    constexpr long double kLargest = std::numeric_limits<int64_t>::max() - 1;
    if (!value) return static_cast<int64_t>(-sign * kLargest);
    const long double nearest = sign * std::ceil(sign * *value);
    return static_cast<int64_t>(std::clamp(Allows(nearest) ? nearest : nearest + sign, -kLargest, kLargest));
  }

  int sign;
  std::optional<long double> value;
  bool is_exclusive = false;
};

Bound Lower(const Conjunction& terms) { return {terms, "minimum", "exclusiveMinimum", 1}; }
Bound Upper(const Conjunction& terms) { return {terms, "maximum", "exclusiveMaximum", -1}; }

// XGrammar follows a small integer, either alone or within a short range.
std::optional<int64_t> Divisor(const Conjunction& terms, bool is_integer, const SchemaContext& context,
                               const std::string& path) {
  constexpr int64_t kLargest = 1024;
  constexpr long double kWidestRange = 9999;
  std::optional<int64_t> divisor;
  for (const Schema* given : Values(terms, "multipleOf")) {
    const double factor = given->is_number() ? given->get<double>() : 0;
    if (factor >= 1 && factor <= kLargest && factor == std::floor(factor)) {
      divisor = std::min(std::lcm(divisor.value_or(1), static_cast<int64_t>(factor)), kLargest + 1);
    } else if (!is_integer || factor <= 0 || std::fmod(1, factor) != 0) {
      context.Refuse("a multipleOf that is not a small integer", path);
    }
  }
  const Bound lower = Lower(terms);
  const Bound upper = Upper(terms);
  const bool is_wide =
      (lower.value || upper.value) && static_cast<long double>(upper.Integer()) - lower.Integer() > kWidestRange;
  if (divisor <= 1 || (divisor <= kLargest && !is_wide)) return divisor;
  context.Refuse("multipleOf over a wide range", path);
  return std::nullopt;
}

std::optional<Pattern> FittedPattern(const Schema& string) {
  const Pattern pattern = Pattern::Parse(WithoutKnownLookahead(string.value("pattern", "^[\\0-\\u{10FFFF}]*$")));
  return pattern.WithLength(string.value("minLength", int64_t{0}), string.value("maxLength", Pattern::kUnbounded));
}

bool IsValid(const Schema& value, const Conjunction& terms, SchemaContext& context, const std::string& path) {
  if (value.is_string()) {
    std::string_view text = value.get_ref<const std::string&>();
    const auto matches = [&](const Schema* pattern) {
      return !pattern->is_string() || context.Matches(*pattern, text, path);
    };
    if (!std::ranges::all_of(Values(terms, "pattern"), matches)) return false;
    int64_t length = 0;
    for (; !text.empty(); ++length) PopCharacter(text);
    const auto [least, most] = CountRange(terms, "minLength", "maxLength");
    return length >= least && length <= most;
  }
  if (value.is_number()) {
    const auto divides = [&](const Schema* factor) {
      return !factor->is_number() || std::fmod(value.get<double>(), factor->get<double>()) == 0;
    };
    return Lower(terms).Allows(value) && Upper(terms).Allows(value) &&
           std::ranges::all_of(Values(terms, "multipleOf"), divides);
  }
  const auto has = [&](const char* keyword) { return !Values(terms, keyword).empty(); };
  const auto of_objects = {"properties",    "required",      "additionalProperties", "patternProperties",
                           "propertyNames", "minProperties", "maxProperties"};
  const auto of_arrays = {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"};
  if ((value.is_object() && std::ranges::any_of(of_objects, has)) ||
      (value.is_array() && std::ranges::any_of(of_arrays, has))) {
    context.Refuse("rules for the parts of an enum's or a const's value", path);
  }
  return true;
}

}  // namespace

std::optional<Schema> String(const Conjunction& terms, SchemaContext& context, const std::string& path) {
  const auto [least, most] = CountRange(terms, "minLength", "maxLength");
  if (least > most) return std::nullopt;
  Schema string = {{"type", "string"}};
  if (least > 0) string["minLength"] = least;
  if (most < Pattern::kUnbounded) string["maxLength"] = most;

  for (const Schema* pattern : Values(terms, "pattern")) {
    if (!pattern->is_string() || context.Parse(*pattern, path) == nullptr) continue;
    if (string.value("pattern", *pattern) != *pattern) context.Refuse("several patterns", path);
    string["pattern"] = *pattern;
  }
  if (string.contains("pattern")) {
    if (FittedPattern(string)) return string;
    context.Refuse("a pattern that does not go with its length", path);
    string.erase("pattern");
  }
  // A format only describes a value, so it gives way to the rules.
  for (const Schema* format : Values(terms, "format")) {
    const std::optional<std::string> pattern =
        format->is_string() ? FormatPattern(format->get<std::string>()) : std::nullopt;
    if (!pattern && format->is_string() && !IsRestricted(string)) string["format"] = *format;
    if (!pattern) continue;
    string["pattern"] = *pattern;
    if (!FittedPattern(string)) string.erase("pattern");
  }
  return string;
}

std::optional<Schema> Number(const Conjunction& terms, const std::string& type, const SchemaContext& context,
                             const std::string& path) {
  const Bound lower = Lower(terms);
  const Bound upper = Upper(terms);
  const std::optional<int64_t> divisor = Divisor(terms, type == "integer", context, path);
  Schema number = {{"type", divisor ? "integer" : type}};
  if (number["type"] == "number") {
    if (lower.value && upper.value && !(lower.Allows(*upper.value) && upper.Allows(*lower.value))) return std::nullopt;
    if (lower.value) number[lower.is_exclusive ? "exclusiveMinimum" : "minimum"] = static_cast<double>(*lower.value);
    if (upper.value) number[upper.is_exclusive ? "exclusiveMaximum" : "maximum"] = static_cast<double>(*upper.value);
    return number;
  }
  const auto step = static_cast<long double>(divisor.value_or(1));
  if (std::ceil(lower.Integer() / step) * step > upper.Integer()) return std::nullopt;
  if (lower.value) number["minimum"] = lower.Integer();
  if (upper.value) number["maximum"] = upper.Integer();
  if (divisor > 1) number["multipleOf"] = *divisor;
  return number;
}

std::optional<Schema> Literals(const Conjunction& terms, const std::optional<std::set<std::string>>& types,
                               SchemaContext& context, const std::string& path) {
  std::vector<Schema> lists;
  for (const Schema* list : Values(terms, "enum")) lists.push_back(*list);
  for (const Schema* value : Values(terms, "const")) lists.push_back(Schema::array({*value}));
  Schema valid = Schema::array();
  for (const Schema& value : lists.front()) {
    const bool is_whole = value.is_number() && value == std::floor(value.get<double>());
    const bool has_type = !types || types->contains(value.type_name()) || (is_whole && types->contains("integer"));
    const auto has_it = [&](const Schema& list) {
      context.Spend(list.size());
      return std::find(list.begin(), list.end(), value) != list.end();
    };
    context.Spend(terms.size() + value.dump().size());
    if (has_type && std::all_of(lists.begin() + 1, lists.end(), has_it) && IsValid(value, terms, context, path))
      valid.push_back(value);
  }
  return valid.empty() ? std::optional<Schema>() : Schema{{"enum", std::move(valid)}};
}

bool IsRestricted(const Schema& string) {
  return string.contains("pattern") || string.contains("minLength") || string.contains("maxLength");
}

Pattern StringPattern(const Schema& string) { return FittedPattern(string).value_or(Pattern{}); }

}  // namespace winnow
