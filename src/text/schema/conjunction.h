#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/schema/normalize.h"
#include "text/schema/pattern.h"

// Several subschemas that all apply to one value, and what they ask of it together. A `path` names that value for
// errors.
namespace winnow {

// What the work on one schema shares. It is bounded, since references and choices can multiply it without end.
class SchemaContext {
 public:
  // One level of recursion. Throws Error if that is too deep, or if the work has grown too large.
  class Step {
   public:
    Step(SchemaContext& context, size_t work);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { --context_.depth_; }

   private:
    SchemaContext& context_;
  };

  explicit SchemaContext(bool strict) : is_strict(strict) {}

  void Spend(size_t work);
  // Throws Error if the schema is strict. Otherwise the caller goes on without the rule.
  void Refuse(std::string_view rule, const std::string& path) const;
  // Null if it has no such key. The library would compare them one by one.
  const Schema* Find(const Schema& object, const std::string& key);
  // Null if the pattern is refused.
  const Pattern* Parse(const std::string& pattern, const std::string& path);
  // A pattern that is refused matches all.
  bool Matches(const std::string& pattern, std::string_view text, const std::string& path);

  bool is_strict;

 private:
  int depth_ = 0;
  int64_t budget_ = int64_t{1} << 22;
  std::map<const Schema*, std::unordered_map<std::string_view, const Schema*>> indexes_;
  std::map<std::string, Pattern> patterns_;
};

struct Term {
  const Schema* schema = nullptr;
  const Schema* choice = nullptr;  // If set, the term is only this anyOf or oneOf, and no branch is taken yet.
  bool is_exclusive = false;       // It is a oneOf.
  bool is_foreign = false;         // It does not shape the value, which is only being tried against it.
  bool is_flat = false;            // Its $ref, allOf and choices have become terms of their own.

  const Schema* Find(const char* keyword) const;
  // Adds one of its subschemas, unless that is null.
  void AddPart(const Schema* part, std::vector<Term>& terms) const;

  auto operator<=>(const Term&) const = default;
};

using Conjunction = std::vector<Term>;

// Makes every term flat, and says whether one `refers` to another part of `root`. False if no value is valid.
bool Flatten(Conjunction& terms, const Schema& root, SchemaContext& context, const std::string& path, bool& refers);

// These take flat terms without a choice.
std::vector<const Schema*> Values(const Conjunction& terms, const char* keyword);
std::pair<int64_t, int64_t> CountRange(const Conjunction& terms, const char* least, const char* most);
void RefuseUnenforceable(const Conjunction& terms, const SchemaContext& context, const std::string& path);
// Nothing if any will do. Without `type`, they are those whose keywords appear. "number" includes the integers.
std::optional<std::set<std::string>> TypesOf(const Conjunction& terms, const SchemaContext& context,
                                             const std::string& path);

struct ObjectKeys {
  explicit ObjectKeys(const Conjunction& terms);

  std::vector<std::string> named;  // In order.
  std::set<std::string> required;
  bool is_open = false;         // To other keys.
  bool may_fit_foreign = true;  // No foreign term requires a key that is never written.
};

}  // namespace winnow
