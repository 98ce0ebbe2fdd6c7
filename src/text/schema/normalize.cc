#include "text/schema/normalize.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <deque>
#include <functional>
#include <iterator>
#include <map>
#include <set>

#include "base/error.h"
#include "text/schema/conjunction.h"
#include "text/schema/scalars.h"

namespace winnow {
namespace {

constexpr std::string_view kDefinitions = "#/$defs/";

using Result = std::optional<Schema>;  // Nothing if no value is valid.

Result AnyOf(std::vector<Schema> choices) {
  if (choices.size() > 1) return Schema{{"anyOf", std::move(choices)}};
  return choices.empty() ? Result() : Result(std::move(choices[0]));
}

// Works on conjunctions of the original's subschemas, since allOf, $ref and the keywords beside anyOf all make one.
class Normalizer {
 public:
  Normalizer(const Schema& root, SchemaContext& context) : root_(root), context_(context) {}

  Result All(Conjunction terms, const std::string& path) {
    const SchemaContext::Step step(context_, terms.size());
    bool refers = false;
    if (!Flatten(terms, root_, context_, path, refers)) return std::nullopt;
    if (!refers) return Choose(terms, path);

    // It may be reached again from within.
    const auto [entry, is_new] = numbers_.try_emplace(terms, definitions_.size());
    const size_t number = entry->second;
    if (is_new) {
      definitions_.emplace_back(Schema::object());
      Result definition = Choose(terms, path);
      definitions_[number] = std::move(definition);
    }
    return definitions_[number] ? Result(Schema{{"$ref", fmt::format("{}{}", kDefinitions, number)}}) : Result();
  }

  void AddDefinitions(Schema& whole) {
    if (definitions_.empty()) return;
    auto& table = (whole["$defs"] = Schema::object()).get_ref<Schema::object_t&>();
    for (Result& definition : definitions_)
      table.emplace_back(std::to_string(table.size()), std::move(definition).value_or(false));
  }

 private:
  // Takes each branch of the first anyOf or oneOf together with all else.
  Result Choose(const Conjunction& terms, const std::string& path) {
    const auto open = std::ranges::find_if(terms, [](const Term& term) { return term.choice != nullptr; });
    if (open == terms.end()) return Typed(terms, path);
    Conjunction rest = terms;
    rest.erase(rest.begin() + (open - terms.begin()));
    const auto with = [&](const Schema& branch, Conjunction others) {
      others.push_back({.schema = &branch, .is_foreign = open->is_foreign});
      return others;
    };

    std::vector<Schema> choices;
    for (const Schema& branch : *open->choice) {
      Result choice = All(with(branch, rest), path);
      if (!choice) continue;
      choices.push_back(std::move(*choice));
      if (!open->is_exclusive || !context_.is_strict) continue;
      for (const Schema& other : *open->choice) {
        if (&other != &branch && MayAlsoFit(with(branch, rest), other))
          context_.Refuse("oneOf with choices that overlap", path);
      }
    }
    return AnyOf(std::move(choices));
  }

  // Whether a value that is written for these terms might be valid for `other` too.
  bool MayAlsoFit(Conjunction terms, const Schema& other) {
    terms.push_back({.schema = &other, .is_foreign = true});
    context_.is_strict = false;
    const bool may = Normalizer(root_, context_).All(std::move(terms), "").has_value();
    context_.is_strict = true;
    return may;
  }

  Result Typed(const Conjunction& terms, const std::string& path) {
    RefuseUnenforceable(terms, context_, path);
    const std::optional<std::set<std::string>> types = TypesOf(terms, context_, path);
    if (!Values(terms, "enum").empty() || !Values(terms, "const").empty())
      return Literals(terms, types, context_, path);
    if (!types) return Schema::object();
    std::vector<Schema> choices;
    for (const std::string& type : *types) {
      Result choice = type == "object"                        ? Object(terms, path)
                      : type == "array"                       ? Array(terms, path)
                      : type == "string"                      ? String(terms, context_, path)
                      : type == "integer" || type == "number" ? Number(terms, type, context_, path)
                                                              : Schema{{"type", type}};
      if (choice) choices.push_back(std::move(*choice));
    }
    return AnyOf(std::move(choices));
  }

  Result Array(const Conjunction& terms, const std::string& path) {
    const auto prefix_of = [](const Term& term) {
      const Schema* items = term.Find("items");
      const Schema* prefix =
          items != nullptr && items->is_array() ? items : term.Find("prefixItems");  // As in draft 7.
      return prefix != nullptr && prefix->is_array() ? prefix : nullptr;
    };
    const auto item = [&](size_t index) {
      Conjunction its;
      for (const Term& term : terms) {
        const Schema* prefix = prefix_of(term);
        const Schema* rest = term.Find(prefix != nullptr && prefix == term.Find("items") ? "additionalItems" : "items");
        term.AddPart(prefix != nullptr && index < prefix->size() ? &(*prefix)[index]
                     : rest != nullptr                           ? rest
                                                                 : term.Find("unevaluatedItems"),
                     its);
      }
      return All(std::move(its), path + "[]");
    };

    auto [least, most] = CountRange(terms, "minItems", "maxItems");
    int64_t longest_prefix = 0;
    for (const Term& term : terms) {
      if (const Schema* prefix = prefix_of(term)) longest_prefix = std::max(longest_prefix, std::ssize(*prefix));
    }
    Schema array = {{"type", "array"}, {"items", false}};
    for (int64_t index = 0; index <= longest_prefix && index < most; ++index) {
      if (Result its = item(index); !its) {
        most = index;
      } else if (index < longest_prefix) {
        array["prefixItems"].push_back(std::move(*its));
      } else if (index == 0 || least > index || !Values(terms, "items").empty()) {
        array["items"] = std::move(*its);
      }
    }
    if (least > most) return std::nullopt;
    if (most == 0) return Schema{{"enum", Schema::array({Schema::array()})}};
    const auto is_true = [](const Schema* flag) { return *flag == true; };
    if (most > 1 && std::ranges::any_of(Values(terms, "uniqueItems"), is_true)) context_.Refuse("uniqueItems", path);
    if (least > 0) array["minItems"] = least;
    if (most < Pattern::kUnbounded) array["maxItems"] = most;
    return array;
  }

  // What the terms ask of the value under this key, or under one that none of them names or matches.
  Conjunction Member(const Conjunction& terms, const std::string* key, const std::string& path) {
    Conjunction its;
    for (const Term& term : terms) {
      const size_t before = its.size();
      if (const Schema* named = key != nullptr ? term.Find("properties") : nullptr)
        term.AddPart(context_.Find(*named, *key), its);
      if (const Schema* matched = key != nullptr ? term.Find("patternProperties") : nullptr) {
        for (const auto& [pattern, schema] : matched->items()) {
          if (context_.Matches(pattern, *key, path)) term.AddPart(&schema, its);
        }
      }
      if (its.size() == before) term.AddPart(term.Find("additionalProperties"), its);
    }
    if (!its.empty()) return its;
    for (const Term& term : terms) term.AddPart(term.Find("unevaluatedProperties"), its);
    return its;
  }

  // An object gets the keys that are named. It gets others only where they are asked for, or where none is named.
  Result Object(const Conjunction& terms, const std::string& path) {
    const ObjectKeys keys(terms);
    if (!keys.may_fit_foreign) return std::nullopt;
    Schema object = {{"type", "object"}, {"properties", Schema::object()}, {"required", Schema::array()}};
    for (const std::string& key : keys.named) {
      Result value = All(Member(terms, &key, path), path.empty() ? key : fmt::format("{:.200}.{}", path, key));
      if (keys.required.contains(key) && !value) return std::nullopt;
      if (keys.required.contains(key)) object["required"].push_back(key);
      if (value) object["properties"].get_ref<Schema::object_t&>().emplace_back(key, std::move(*value));
    }
    const int64_t named = std::ssize(object["properties"]);
    auto [least, most] = CountRange(terms, "minProperties", "maxProperties");
    if (least > most || std::ssize(keys.required) > most) return std::nullopt;

    object["additionalProperties"] = false;
    // XGrammar counts a key that is written twice as two.
    const bool needs_distinct = least > 1 && least > std::ssize(keys.required);
    const bool has_others = keys.is_open && !(needs_distinct && least <= named) && AddOtherKeys(terms, path, object);
    if (!has_others && least > named) return std::nullopt;
    if (has_others && needs_distinct) context_.Refuse("minProperties above the number of its properties", path);
    if (named > 0 && !Values(terms, "propertyNames").empty()) context_.Refuse("propertyNames beside properties", path);
    if (least > std::ssize(keys.required)) object["minProperties"] = least;
    if (most < (has_others ? Pattern::kUnbounded : named)) object["maxProperties"] = most;
    return object;
  }

  bool AddOtherKeys(const Conjunction& terms, const std::string& path, Schema& object) {
    Conjunction names;
    Conjunction values;
    Schema matched;
    for (const Term& term : terms) {
      term.AddPart(term.Find("propertyNames"), names);
      const Schema* patterns = term.Find("patternProperties");
      if (patterns == nullptr || !patterns->is_object() || patterns->empty()) {
        std::ranges::copy(Member({term}, nullptr, path), std::back_inserter(values));
      } else if (!object["properties"].empty()) {
        return false;
      } else if (patterns->size() > 1 || !matched.is_null()) {
        context_.Refuse("patternProperties with several patterns", path);
      } else {
        matched = {{"pattern", patterns->begin().key()}};
        term.AddPart(&patterns->front(), values);
      }
    }
    Result value = All(std::move(values), path + ".*");
    if (!value) return false;
    if (object["properties"].empty() && (!names.empty() || !matched.is_null())) {
      matched["type"] = "string";
      names.push_back({.schema = &kept_.emplace_back(std::move(matched))});
      Result name = All(std::move(names), path + ".*");
      if (!name) return false;
      object["propertyNames"] = std::move(*name);
    }
    object["additionalProperties"] = std::move(*value);
    return true;
  }

  const Schema& root_;
  SchemaContext& context_;
  std::map<Conjunction, size_t> numbers_;
  std::vector<Result> definitions_;
  std::deque<Schema> kept_;  // Terms that are no part of the original.
};

// Calls `visit` for each schema directly within one in normal form.
template <typename Part>
void ForEachChild(Part& schema, const auto& visit) {
  for (const char* key : {"anyOf", "prefixItems", "properties"}) {
    if (!schema.contains(key)) continue;
    for (Part& child : schema[key]) visit(child);
  }
  for (const char* key : {"items", "additionalProperties", "propertyNames"}) {
    if (schema.contains(key)) visit(schema[key]);
  }
}

// A call's arguments are written by other means than XGrammar's objects, which count nothing and match no key.
void CheckArguments(const Schema& part, const Schema& root, SchemaContext& context) {
  const SchemaContext::Step step(context, 1);
  const Schema& schema = Resolve(part, root);
  if (schema.contains("anyOf")) ForEachChild(schema, [&](const Schema& each) { CheckArguments(each, root, context); });
  for (const char* keyword : {"enum", "minProperties", "maxProperties"}) {
    if (schema.contains(keyword)) context.Refuse(fmt::format("{} for all of its arguments", keyword), "");
  }
  if (schema.contains("propertyNames") && Resolve(schema["propertyNames"], root) != Schema{{"type", "string"}}) {
    context.Refuse("a rule for the names of its arguments", "");
  }
}

}  // namespace

Schema Normalize(const Schema& schema, Strictness strictness, bool as_arguments) {
  static const Schema kObject = {{"type", "object"}};
  SchemaContext context(strictness == Strictness::kStrict);
  Normalizer normalizer(schema, context);
  Conjunction terms = {{.schema = &schema}};
  if (as_arguments) terms.push_back({.schema = &kObject});
  Result whole = normalizer.All(std::move(terms), "");
  if (!whole && context.is_strict) throw Error("allows no value");
  if (!whole) return Normalize(Schema::object(), strictness, as_arguments);
  normalizer.AddDefinitions(*whole);
  if (as_arguments) CheckArguments(*whole, *whole, context);
  return std::move(*whole);
}

const Schema& Resolve(const Schema& part, const Schema& root) {
  if (!part.contains("$ref")) return part;  // NOLINT(bugprone-return-const-ref-from-parameter): it is in `root`.
  const size_t number = std::stoul(part["$ref"].get<std::string>().substr(kDefinitions.size()));
  return std::next(root["$defs"].get_ref<const Schema::object_t&>().begin(), static_cast<ptrdiff_t>(number))->second;
}

Schema ForXGrammar(const Schema& part, const Schema& root) {
  std::set<std::string> needed;
  std::deque<std::pair<std::string, Schema>> definitions;
  const std::function<void(Schema&)> rewrite = [&](Schema& schema) {
    if (schema.contains("$ref") && needed.insert(schema["$ref"].get<std::string>()).second) {
      definitions.emplace_back(schema["$ref"].get<std::string>().substr(kDefinitions.size()), Resolve(schema, root));
    }
    if (IsRestricted(schema)) schema = {{"type", "string"}, {"pattern", StringPattern(schema).ForJsonString()}};
    ForEachChild(schema, rewrite);
  };
  Schema whole = part;
  whole.erase("$defs");
  rewrite(whole);
  for (; !definitions.empty(); definitions.pop_front()) {
    auto& [name, definition] = definitions.front();
    rewrite(definition);
    if (!whole.contains("$defs")) whole["$defs"] = Schema::object();
    whole["$defs"].get_ref<Schema::object_t&>().emplace_back(name, std::move(definition));
  }
  return whole;
}

}  // namespace winnow
