#include "text/reply/argument_structure.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/schema/scalars.h"

namespace winnow {
namespace {

// Each order of the required arguments is spelled out, with the optional ones at each point. Where that would take more
// than these, the required ones keep the schema's order, and failing that all do.
constexpr size_t kMaxShuffled = 4;
constexpr size_t kMaxOrdersBytes = size_t{64} << 10;

using Structures = std::vector<Structure>;

Structure Regex(const std::string& regex) {
  return regex.empty() ? Text("") : Structure{{"type", "regex"}, {"pattern", regex}};
}

// The same as one automaton, in place of a rule for each part. Only then are long runs quick to follow.
Structure Automaton(const std::string& regex) {
  return {{"type", "grammar"}, {"grammar", fmt::format("root ::= Regex({})", Structure(regex).dump())}};
}

Structure UpTo(size_t count, Structure part) {
  return {{"type", "repeat"}, {"min", 0}, {"max", count}, {"content", std::move(part)}};
}

// A regular expression for the rest of any word but these. They have `depth` characters in common.
std::string WordsBut(const std::vector<std::string_view>& words, size_t depth) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  std::map<char, std::vector<std::string_view>> by_next;
  bool may_end = depth > 0;
  for (const std::string_view word : words) {
    may_end &= word.size() != depth;
    if (word.size() > depth && kLetters.find(word[depth]) != kLetters.npos) by_next[word[depth]].push_back(word);
  }
  std::string others(kLetters);
  std::erase_if(others, [&](char c) { return by_next.contains(c); });
  std::string regex = fmt::format("([{}-]\\w*", others);
  for (const auto& [next, those] : by_next) regex += fmt::format("|{}{}", next, WordsBut(those, depth + 1));
  return regex + (may_end ? ")?" : ")");
}

class ArgumentWriter {
 public:
  ArgumentWriter(const CallFormat& format, const Schema& root)
      : format_(format), root_(root), is_json_(format == kJsonCalls) {}

  Structure All(const Schema& part) {
    const Schema& schema = Resolve(part, root_);
    if (schema.contains("anyOf")) return EachChoice(schema, [&](const Schema& choice) { return All(choice); });
    if (!schema.contains("properties"))
      return All(Normalize(Schema::object(), Strictness::kLax, /*as_arguments=*/true));
    const bool is_open = schema["additionalProperties"] != false;
    if (is_json_ && (schema["properties"].size() < 2 || is_open)) return JsonValue(schema, root_);

    const auto required_keys = schema["required"].get<std::set<std::string>>();
    Structures required;
    Structures optional;
    Structures in_order;
    std::vector<std::string_view> keys;
    for (const auto& [key, value] : schema["properties"].get_ref<const Schema::object_t&>()) {
      const bool is_required = required_keys.contains(key);
      const Structure& argument =
          (is_required ? required : optional).emplace_back(Argument(Text(is_json_ ? EscapeJson(key) : key), value));
      in_order.push_back(is_required ? argument : UpTo(1, argument));
      if (IsIdentifier(key)) keys.push_back(key);
    }
    size_t most_optional = optional.size();
    if (is_open) {
      constexpr size_t kMaxOthers = 64;
      in_order.push_back(
          UpTo(kMaxOthers, optional.emplace_back(Argument(Regex(WordsBut(keys, 0)), schema["additionalProperties"]))));
      most_optional += kMaxOthers;
    }

    const Orders orders{Either(optional), optional.empty() ? 0 : most_optional, is_json_ ? ", " : ""};
    const size_t point_bytes =
        orders.optional.dump().size() + Structure(required).dump().size() / std::max<size_t>(required.size(), 1);
    const auto fits = [&](size_t points) { return (is_json_ ? 2 : 1) * points * point_bytes <= kMaxOrdersBytes; };
    size_t shuffled_points = 1;
    for (size_t count = 1; count <= std::min(required.size(), kMaxShuffled); ++count)
      shuffled_points = 1 + count * shuffled_points;
    const bool shuffles = required.size() <= kMaxShuffled && fits(shuffled_points);
    if (!shuffles && !fits(required.size() + 1))
      return is_json_ ? JsonValue(schema, root_) : Sequence(std::move(in_order));
    return is_json_ ? Sequence({Text("{"), orders.First(required, shuffles), Text("}")})
                    : orders.Rest(required, shuffles);
  }

 private:
  struct Orders {
    // Each required argument that may come next, with all that follows it.
    Structures Next(const Structures& required, bool shuffles, std::string_view before) const {
      Structures choices;
      for (size_t i = 0; i < required.size() && (shuffles || i == 0); ++i) {
        Structures others = required;
        others.erase(others.begin() + static_cast<ptrdiff_t>(i));
        choices.push_back(Sequence({Text(before), required[i], Rest(others, shuffles)}));
      }
      return choices;
    }

    Structure Rest(const Structures& required, bool shuffles) const {
      Structure some = most_optional > 0 ? UpTo(most_optional, Sequence({Text(separator), optional})) : Text("");
      return Sequence({std::move(some), Either(Next(required, shuffles, separator))});
    }

    // The same, where no separator comes before the first.
    Structure First(const Structures& required, bool shuffles) const {
      Structures choices = Next(required, shuffles, "");
      if (required.empty()) choices.push_back(Text(""));
      if (most_optional > 0) choices.push_back(Sequence({optional, Rest(required, shuffles)}));
      return Either(std::move(choices));
    }

    Structure optional;  // Any one of them.
    size_t most_optional;
    std::string_view separator;
  };

  static Structure EachChoice(const Schema& schema, const auto& structure_of) {
    Structures choices;
    for (const Schema& choice : schema["anyOf"]) choices.push_back(structure_of(choice));
    return Either(std::move(choices));
  }

  Structure Argument(Structure key, const Schema& value) {
    if (is_json_) return Sequence({Text("\""), std::move(key), Text("\": "), Counted(JsonValue(value, root_))});
    return Sequence({Text(format_.key_open), std::move(key), Value(value), Text(format_ == kDsmlCalls ? "\n" : "")});
  }

  // With the tags around it, from the end of the key on. A string has no quotes there, and nothing in it is escaped.
  Structure Value(const Schema& part) {
    const Schema& schema = Resolve(part, root_);
    if (schema.contains("anyOf")) return EachChoice(schema, [&](const Schema& choice) { return Value(choice); });
    if (schema.contains("enum")) {
      Structures choices;
      for (const Schema& value : schema["enum"]) {
        const Structure text =
            value.is_string() ? Text(value.get<std::string>()) : JsonValue({{"enum", Schema::array({value})}}, root_);
        choices.push_back(Counted(Sequence({Opening(value.is_string()), text, Text(format_.value_close)})));
      }
      return Either(std::move(choices));
    }
    if (schema.value("type", "") == "string") return Counted(Sequence({Opening(true), String(schema)}));
    Structure json = Counted(Sequence({Opening(false), JsonValue(schema, root_), Text(format_.value_close)}));
    return schema.contains("type") ? json : Either({std::move(json), Value({{"type", "string"}})});
  }

  Structure Opening(bool is_string) const {
    const std::string attribute = format_ == kDsmlCalls ? fmt::format(" string=\"{}\"", is_string) : "";
    return Text(fmt::format("{}{}{}", format_.key_close, attribute, format_.value_open));
  }

  // Through its closing tag.
  Structure String(const Schema& schema) const {
    const std::string_view close = format_.value_close;
    if (IsRestricted(schema)) return Automaton(StringPattern(schema).ForRawText(close));
    return {{"type", "tag"},
            {"begin", ""},
            {"content", {{"type", "any_text"}, {"excludes", Structure::array()}}},
            {"end", close}};
  }

  // Definitions are copied for each value that refers to them, and choices may share them.
  Structure Counted(Structure structure) {
    bytes_ += structure.dump().size();
    if (bytes_ > kMaxGrammarBytes) throw Error("makes a grammar of over {} bytes", kMaxGrammarBytes);
    return structure;
  }

  const CallFormat& format_;
  const Schema& root_;
  bool is_json_;
  size_t bytes_ = 0;
};

}  // namespace

Structure Arguments(const CallFormat& format, const Schema& parameters) {
  return ArgumentWriter(format, parameters).All(parameters);
}

}  // namespace winnow
