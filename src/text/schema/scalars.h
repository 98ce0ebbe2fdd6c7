#pragma once

#include "text/schema/conjunction.h"

// The normal forms of strings, numbers and lists of literals. Each is nothing if no value is valid.
namespace winnow {

std::optional<Schema> String(const Conjunction& terms, SchemaContext& context, const std::string& path);
std::optional<Schema> Number(const Conjunction& terms, const std::string& type, const SchemaContext& context,
                             const std::string& path);
// Of terms with `enum` or `const`.
std::optional<Schema> Literals(const Conjunction& terms, const std::optional<std::set<std::string>>& types,
                               SchemaContext& context, const std::string& path);

// Whether a normal form is of a string with a pattern or a length, and those as one pattern.
bool IsRestricted(const Schema& string);
Pattern StringPattern(const Schema& string);

}  // namespace winnow
