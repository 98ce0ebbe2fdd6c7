#include "text/schema/conjunction.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/cancellation.h"
#include "base/error.h"
#include "text/schema/known_patterns.h"

namespace winnow {
namespace {

// Null unless it is a path within the schema.
const Schema* Follow(const Schema& reference, const Schema& root, SchemaContext& context) try {
  if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) return nullptr;
  std::vector<std::string> keys;
  for (Schema::json_pointer rest(reference.get<std::string>().substr(1)); !rest.empty(); rest.pop_back()) {
    keys.push_back(rest.back());
  }
  const Schema* at = &root;
  for (const std::string& key : keys | std::views::reverse) {
    if (at != nullptr) at = at->is_array() ? &at->at(Schema::json_pointer("/" + key)) : context.Find(*at, key);
  }
  return at;
} catch (const Schema::exception&) {
  return nullptr;
}

bool HasAny(const Conjunction& terms, std::initializer_list<const char*> keywords) {
  return std::ranges::any_of(terms, [&](const Term& term) {
    return !term.is_foreign &&
           std::ranges::any_of(keywords, [&](const char* key) { return term.Find(key) != nullptr; });
  });
}

std::set<std::string> ImpliedTypes(const Conjunction& terms) {
  std::set<std::string> types;
  if (HasAny(terms, {"properties", "required", "additionalProperties", "patternProperties", "propertyNames",
                     "unevaluatedProperties", "minProperties", "maxProperties"})) {
    types.insert("object");
  }
  if (HasAny(terms, {"items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"}))
    types.insert("array");
  if (HasAny(terms, {"pattern", "minLength", "maxLength"})) types.insert("string");
  if (HasAny(terms, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}))
    types.insert({"number", "integer"});
  return types;
}

}  // namespace

SchemaContext::Step::Step(SchemaContext& context, size_t work) : context_(context) {
  constexpr int kMaxDepth = 200;
  constexpr size_t kStepWork = 16;
  if (context.depth_ == kMaxDepth) throw Error("is nested too deep, counting its references");
  context.Spend(kStepWork * (1 + work));
  ++context.depth_;
}

void SchemaContext::Spend(size_t work) {
  CancellationScope::Check();
  budget_ -= static_cast<int64_t>(work);
  if (budget_ < 0) throw Error("is too complex: its references and choices multiply");
}

void SchemaContext::Refuse(std::string_view rule, const std::string& path) const {
  if (!is_strict) return;
  throw Error("has {}{}, which cannot be enforced while the answer is written", rule,
              path.empty() ? "" : fmt::format(" at `{:.200}`", path));
}

const Schema* SchemaContext::Find(const Schema& object, const std::string& key) {
  if (!object.is_object()) return nullptr;
  const auto [entry, is_new] = indexes_.try_emplace(&object);
  auto& index = entry->second;
  if (is_new) {
    for (const auto& [name, value] : object.get_ref<const Schema::object_t&>()) index.emplace(name, &value);
  }
  const auto found = index.find(key);
  return found == index.end() ? nullptr : found->second;
}

const Pattern* SchemaContext::Parse(const std::string& pattern, const std::string& path) {
  Spend(pattern.size());
  if (const auto known = patterns_.find(pattern); known != patterns_.end()) return &known->second;
  try {
    Pattern parsed = Pattern::Parse(WithoutKnownLookahead(pattern));
    parsed.ForJsonString();
    return &(patterns_[pattern] = std::move(parsed));
  } catch (const Error& error) {
    Refuse(fmt::format("a pattern with {}", error.what()), path);
    return nullptr;
  }
}

bool SchemaContext::Matches(const std::string& pattern, std::string_view text, const std::string& path) {
  const Pattern* parsed = Parse(pattern, path);
  return parsed == nullptr || parsed->Matches(text, budget_);
}

const Schema* Term::Find(const char* keyword) const {
  const auto found = schema->find(keyword);
  return found == schema->end() ? nullptr : &*found;
}

void Term::AddPart(const Schema* part, std::vector<Term>& terms) const {
  if (part != nullptr) terms.push_back({.schema = part, .is_foreign = is_foreign});
}

bool Flatten(Conjunction& terms, const Schema& root, SchemaContext& context, const std::string& path, bool& refers) {
  Conjunction flat;
  std::set<Term> seen;
  for (Conjunction waiting(terms.rbegin(), terms.rend()); !waiting.empty();) {
    Term term = waiting.back();
    waiting.pop_back();
    context.Spend(1 + term.schema->size());
    const bool was_flat = std::exchange(term.is_flat, true);
    if (!seen.insert(term).second) continue;
    const Schema* negated = term.Find("not");  // Zod writes one that is empty for a value that cannot be.
    if (*term.schema == false || (negated != nullptr && (*negated == true || *negated == Schema::object())))
      return false;
    if (!term.schema->is_object() && *term.schema != true) context.Refuse("a schema that is no object", path);
    if (!term.schema->is_object()) continue;
    // A bare reference adds nothing of its own, so all that lead to one definition can share it.
    const auto is_idle = [](const auto& entry) {
      return entry.first == "$ref" || entry.first == "description" || entry.first == "title" ||
             entry.first == "default";
    };
    if (!std::ranges::all_of(term.schema->get_ref<const Schema::object_t&>(), is_idle)) flat.push_back(term);
    if (was_flat) continue;

    for (const auto& [keyword, is_exclusive] : {std::pair{"anyOf", false}, {"oneOf", true}}) {
      const Schema* choice = term.Find(keyword);
      if (choice != nullptr) flat.push_back({term.schema, choice, is_exclusive, term.is_foreign, /*is_flat=*/true});
    }
    if (const Schema* all = term.Find("allOf")) {
      for (auto part = all->rbegin(); part != all->rend(); ++part) term.AddPart(&*part, waiting);
    }
    if (const Schema* reference = term.Find("$ref")) {
      const Schema* target = Follow(*reference, root, context);
      if (target == nullptr)
        context.Refuse(fmt::format("a $ref that leads to no part of it ({:.100})", reference->dump()), path);
      term.AddPart(target, waiting);
      refers = true;
    }
  }
  terms = std::move(flat);
  return true;
}

std::vector<const Schema*> Values(const Conjunction& terms, const char* keyword) {
  std::vector<const Schema*> values;
  for (const Term& term : terms) {
    if (const Schema* value = term.Find(keyword)) values.push_back(value);
  }
  return values;
}

std::pair<int64_t, int64_t> CountRange(const Conjunction& terms, const char* least, const char* most) {
  const auto count = [](const Schema* value, int64_t otherwise) {
    return value->is_number() ? static_cast<int64_t>(std::clamp<double>(*value, 0, Pattern::kUnbounded)) : otherwise;
  };
  std::pair<int64_t, int64_t> range{0, Pattern::kUnbounded};
  for (const Schema* value : Values(terms, least)) range.first = std::max(range.first, count(value, 0));
  for (const Schema* value : Values(terms, most)) range.second = std::min(range.second, count(value, range.second));
  return range;
}

void RefuseUnenforceable(const Conjunction& terms, const SchemaContext& context, const std::string& path) {
  for (const char* keyword : {"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "contains",
                              "$dynamicRef", "$recursiveRef"}) {
    if (!Values(terms, keyword).empty()) context.Refuse(keyword, path);
  }
}

std::optional<std::set<std::string>> TypesOf(const Conjunction& terms, const SchemaContext& context,
                                             const std::string& path) {
  static const std::set<std::string> kAll = {"array", "boolean", "integer", "null", "number", "object", "string"};
  const bool is_stated = HasAny(terms, {"type", "enum", "const"});
  std::set<std::string> types = is_stated ? kAll : ImpliedTypes(terms);
  if (types.empty()) return std::nullopt;
  for (const Schema* listed : Values(terms, "type")) {
    std::set<std::string> its;
    for (const Schema& name : *listed) {
      const bool is_known = name.is_string() && kAll.contains(name.get<std::string>());
      if (!is_known) context.Refuse(fmt::format("the type {:.100}", name.dump()), path);
      is_known ? static_cast<void>(its.insert(name.get<std::string>())) : its.insert(kAll.begin(), kAll.end());
    }
    if (its.contains("number")) its.insert("integer");
    std::erase_if(types, [&](const std::string& type) { return !its.contains(type); });
  }
  if (types.contains("number")) types.erase("integer");
  return types;
}

ObjectKeys::ObjectKeys(const Conjunction& terms) {
  std::set<std::string> known;
  bool lists_keys = false;
  for (const Term& term : terms) {
    if (term.is_foreign) continue;
    const Schema* properties = term.Find("properties");
    if (properties != nullptr && properties->is_object()) {
      lists_keys = true;
      for (const auto& [key, schema] : properties->items()) {
        if (known.insert(key).second) named.push_back(key);
      }
    }
    for (const char* keyword : {"additionalProperties", "unevaluatedProperties", "patternProperties"}) {
      is_open |= term.Find(keyword) != nullptr && *term.Find(keyword) != false;
    }
  }
  is_open |= !lists_keys;

  for (const bool foreign : {false, true}) {
    for (const Term& term : terms) {
      const Schema* keys = term.is_foreign == foreign ? term.Find("required") : nullptr;
      if (keys == nullptr) continue;
      for (const Schema& key : *keys) {
        if (!key.is_string()) continue;
        required.insert(key.get<std::string>());
        if (!known.insert(key.get<std::string>()).second) continue;
        named.push_back(key);
        may_fit_foreign &= !foreign || is_open;
      }
    }
  }
}

}  // namespace winnow
