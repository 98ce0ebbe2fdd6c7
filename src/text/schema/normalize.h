#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>

// XGrammar follows one kind of keyword in each schema, and passes over the rest. So schemas are first rewritten in a
// normal form, in which it follows all. Each value of the normal form is valid for the original. It is one of:
//
//   {}                                  any value
//   {"$ref": "#/$defs/N"}               with the definitions at the root
//   {"enum": [...]}
//   {"anyOf": [...]}
//   {"type": one, ...}                  with that type's own keywords, and never a rule beside a choice
namespace winnow {

using Schema = nlohmann::ordered_json;

enum class Strictness : uint8_t {
  kStrict,  // A rule that cannot be enforced is an Error, which names its place.
  kLax,     // It is passed over.
};

// With `as_arguments`, it must be an object whose keys are a call's arguments. Throws Error if it is too complex.
Schema Normalize(const Schema& schema, Strictness strictness, bool as_arguments = false);

// These take a part of a normal form. A reference leads to its definition, and anything else to itself.
const Schema& Resolve(const Schema& part, const Schema& root);
// A schema of its own, for JSON: with the definitions that it needs, and its strings' rules in XGrammar's terms.
Schema ForXGrammar(const Schema& part, const Schema& root);

}  // namespace winnow
