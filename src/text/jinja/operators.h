#pragma once

#include <cstddef>
#include <string_view>

#include "text/jinja/value.h"

// Python's operators, as Jinja's sandbox applies them. Each throws Error where Python raises an exception.
namespace winnow::jinja {

using BinaryOperator = Value (*)(const Value& left, const Value& right);

// The arithmetic or comparison spelled `symbol`, such as "//", "<=" or "not in". Null if there is none.
BinaryOperator FindOperator(std::string_view symbol);

Value Add(const Value& left, const Value& right);
Value Negate(const Value& value);
bool IsLess(const Value& left, const Value& right);
size_t Length(const Value& value);

// What a loop over `value` visits, as a value of Type::kList.
Value Iterate(const Value& value);

// `value.name` prefers a method to a key of that name, and `value[key]` a key. What is absent is undefined.
Value GetAttribute(const Value& value, const Value& name);
Value GetItem(const Value& value, const Value& key);

// Bounds that were left out are none.
Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step);

// `value` as a count or position, limited to a size far beyond any real one.
int64_t ToCount(const Value& value);

// `unit` repeated, as by Python's `*`.
Value Repeat(const Value& unit, const Value& times);

}  // namespace winnow::jinja
