#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <map>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace winnow::jinja {
namespace {

constexpr int64_t kMaxRepeatedSize = 1 << 24;  // Bytes or items.

[[noreturn]] void FailOperands(std::string_view verb, const Value& left, const Value& right) {
  throw Error("cannot {} {} and {}", verb, left.Describe(), right.Describe());
}

// Whether to compute in integers, not in floats.
bool AreIntegers(std::string_view verb, const Value& left, const Value& right) {
  if (!left.IsNumber() || !right.IsNumber()) FailOperands(verb, left, right);
  return left.IsInteger() && right.IsInteger();
}

// Python's integers have no limit. Ours stop well short of Integer's, so that only a product can overflow.
Value Checked(Integer value, bool overflowed = false) {
  constexpr Integer kLimit = Integer{1} << 120;
  if (overflowed || value > kLimit || value < -kLimit) throw Error("an integer is too large");
  return value;
}

bool AreStrings(const Value& left, const Value& right) { return left.Is(Type::kString) && right.Is(Type::kString); }

bool AreLikeSequences(const Value& left, const Value& right) {
  return left.Is(Type::kList) && right.Is(Type::kList) && left.list_kind() == right.list_kind() &&
         left.list_kind() <= ListKind::kTuple;
}

bool IsIndexable(const Value& value) {
  return value.Is(Type::kString) || (value.Is(Type::kList) && value.list_kind() <= ListKind::kRange);
}

Value Subtract(const Value& left, const Value& right) {
  if (AreIntegers("subtract", left, right)) return Checked(left.AsInteger() - right.AsInteger());
  return left.AsFloat() - right.AsFloat();
}

Value Multiply(const Value& left, const Value& right) {
  if (IsIndexable(left)) return Repeat(left, right);
  if (IsIndexable(right)) return Repeat(right, left);
  if (!AreIntegers("multiply", left, right)) return left.AsFloat() * right.AsFloat();
  Integer product = 0;
  const bool overflowed = __builtin_mul_overflow(left.AsInteger(), right.AsInteger(), &product);
  return Checked(product, overflowed);
}

bool DividesIntegers(const Value& left, const Value& right) {
  const bool integers = AreIntegers("divide", left, right);
  if (!right.IsTrue()) throw Error("division by zero");
  return integers;
}

Value Divide(const Value& left, const Value& right) {
  DividesIntegers(left, right);
  return left.AsFloat() / right.AsFloat();
}

// The result has the divisor's sign.
Value Modulo(const Value& left, const Value& right) {
  if (left.Is(Type::kString)) throw Error("formatting a string with % is not supported");
  if (DividesIntegers(left, right))
    return ((left.AsInteger() % right.AsInteger()) + right.AsInteger()) % right.AsInteger();
  const double remainder = std::fmod(left.AsFloat(), right.AsFloat());
  if (remainder == 0) return std::copysign(0.0, right.AsFloat());
  return (remainder < 0) == (right.AsFloat() < 0) ? remainder : remainder + right.AsFloat();
}

Value FloorDivide(const Value& left, const Value& right) {
  const bool integers = DividesIntegers(left, right);
  const Value multiple = Subtract(left, Modulo(left, right));
  if (integers) return multiple.AsInteger() / right.AsInteger();
  return std::copysign(std::round(multiple.AsFloat() / right.AsFloat()), left.AsFloat() / right.AsFloat());
}

std::partial_ordering Compare(const Value& left, const Value& right) {
  if (AreStrings(left, right)) {
    SpendOnBytes(std::min(left.AsString().size(), right.AsString().size()));
    return left.AsString() <=> right.AsString();
  }
  if (AreLikeSequences(left, right)) {
    const auto [left_item, right_item] = std::ranges::mismatch(left.AsList(), right.AsList());
    if (left_item != left.AsList().end() && right_item != right.AsList().end()) return Compare(*left_item, *right_item);
    return left.AsList().size() <=> right.AsList().size();
  }
  if (AreIntegers("compare", left, right)) return left.AsInteger() <=> right.AsInteger();
  return left.AsFloat() <=> right.AsFloat();
}

bool Contains(const Value& container, const Value& item) {
  if (container.Is(Type::kString)) {
    SpendOnSearch(container.AsString(), item.AsString());
    return container.AsString().find(item.AsString()) != std::string::npos;
  }
  if (container.Is(Type::kDict)) return Find(container.AsDict(), item) != nullptr;
  const Value items = Iterate(container);
  return std::ranges::find(items.AsList(), item) != items.AsList().end();
}

// The position of item `index` among `size`, counting from the end if it is negative.
std::optional<size_t> Position(int64_t index, int64_t size) {
  if (index < -size || index >= size) return std::nullopt;
  return index < 0 ? index + size : index;
}

// Calls `visit` with each item of a slice.
template <typename Items, typename Visit>
void VisitSlice(const Items& items, const Value& start, const Value& stop, int64_t step, Visit visit) {
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = std::ssize(items) + low;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.Is(Type::kNone)) return fallback;
    const int64_t index = ToCount(bound);
    return std::clamp<int64_t>(index < 0 ? index + std::ssize(items) : index, low, high);
  };
  const int64_t end = resolve(stop, step > 0 ? high : low);
  for (int64_t i = resolve(start, step > 0 ? low : high); step > 0 ? i < end : i > end; i += step) visit(items[i]);
}

}  // namespace

BinaryOperator FindOperator(std::string_view symbol) {
  using Operand = const Value&;
  static const std::map<std::string_view, BinaryOperator> operators = {
      {"+", Add},
      {"-", Subtract},
      {"*", Multiply},
      {"/", Divide},
      {"//", FloorDivide},
      {"%", Modulo},
      {"~", [](Operand a, Operand b) -> Value { return ToText(a) + ToText(b); }},
      {"==", [](Operand a, Operand b) -> Value { return a == b; }},
      {"!=", [](Operand a, Operand b) -> Value { return a != b; }},
      {"<", [](Operand a, Operand b) -> Value { return std::is_lt(Compare(a, b)); }},
      {"<=", [](Operand a, Operand b) -> Value { return std::is_lteq(Compare(a, b)); }},
      {">", [](Operand a, Operand b) -> Value { return std::is_gt(Compare(a, b)); }},
      {">=", [](Operand a, Operand b) -> Value { return std::is_gteq(Compare(a, b)); }},
      {"in", [](Operand a, Operand b) -> Value { return Contains(b, a); }},
      {"not in", [](Operand a, Operand b) -> Value { return !Contains(b, a); }},
  };
  const auto found = operators.find(symbol);
  return found == operators.end() ? nullptr : found->second;
}

Value Add(const Value& left, const Value& right) {
  if (AreStrings(left, right)) return left.AsString() + right.AsString();
  if (AreLikeSequences(left, right)) {
    List items = left.AsList();
    items.insert(items.end(), right.AsList().begin(), right.AsList().end());
    return {std::move(items), left.list_kind()};
  }
  if (AreIntegers("add", left, right)) return Checked(left.AsInteger() + right.AsInteger());
  return left.AsFloat() + right.AsFloat();
}

Value Negate(const Value& value) { return value.IsInteger() ? Value(-value.AsInteger()) : Value(-value.AsFloat()); }

bool IsLess(const Value& left, const Value& right) { return std::is_lt(Compare(left, right)); }

size_t Length(const Value& value) {
  if (value.Is(Type::kUndefined)) return 0;
  if (value.Is(Type::kString)) return CountCharacters(value.AsString());
  if (value.Is(Type::kDict)) return value.AsDict().size();
  if (!value.Is(Type::kList) || value.list_kind() == ListKind::kGenerator) value.FailAs("a value with a length");
  return value.AsList().size();
}

Value Iterate(const Value& value) {
  if (value.Is(Type::kList)) return value;
  List items;
  if (value.Is(Type::kString)) {
    for (const std::string_view character : Characters(value.AsString())) items.emplace_back(character);
  } else if (value.Is(Type::kDict)) {
    for (const auto& entry : value.AsDict()) items.push_back(entry.first);
  } else if (!value.Is(Type::kUndefined)) {
    value.FailAs("a value with items");
  }
  return items;
}

Value GetAttribute(const Value& value, const Value& name) {
  if (value.Is(Type::kUndefined)) throw Error("cannot read '{}' of {}", name.AsString(), value.Describe());
  if (value.Is(Type::kObject)) return value.AsObject().Attribute(name.AsString());
  if (auto method = BindMethod(value, name.AsString())) return std::move(*method);
  const Value* found = nullptr;
  if (value.Is(Type::kDict)) found = Find(value.AsDict(), name);
  if (value.Is(Type::kNamespace)) found = Find(value.AsNamespace(), name);
  return found != nullptr ? *found : Value::Undefined(name.AsString());
}

Value GetItem(const Value& value, const Value& key) {
  if (value.Is(Type::kDict)) {
    if (const Value* found = Find(value.AsDict(), key)) return *found;
  }
  if (key.Is(Type::kString)) return GetAttribute(value, key);
  if (value.Is(Type::kUndefined)) throw Error("cannot read an item of {}", value.Describe());
  if (!key.IsInteger() || !IsIndexable(value)) return {};
  if (value.Is(Type::kList)) {
    const auto position = Position(ToCount(key), std::ssize(value.AsList()));
    return position ? value.AsList()[*position] : Value();
  }
  const auto characters = Characters(value.AsString());
  const auto position = Position(ToCount(key), std::ssize(characters));
  return position ? Value(characters[*position]) : Value();
}

Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!IsIndexable(value)) value.FailAs("a string or a list to slice");
  const int64_t stride = step.Is(Type::kNone) ? 1 : ToCount(step);
  if (stride == 0) throw Error("a slice's step cannot be zero");
  if (value.Is(Type::kString)) {
    std::string text;
    VisitSlice(Characters(value.AsString()), start, stop, stride, [&](std::string_view c) { text += c; });
    return text;
  }
  List items;
  VisitSlice(value.AsList(), start, stop, stride, [&](const Value& item) { items.push_back(item); });
  return {std::move(items), value.list_kind()};
}

int64_t ToCount(const Value& value) {
  constexpr Integer kLimit = Integer{1} << 60;
  return static_cast<int64_t>(std::clamp(value.AsInteger(), -kLimit, kLimit));
}

Value Repeat(const Value& unit, const Value& times) {
  const auto repeat = [count = ToCount(times)]<typename Items>(const Items& items) {
    Items result;
    if (items.empty()) return result;
    if (count > kMaxRepeatedSize / std::ssize(items)) throw Error("a value repeated {} times is too large", count);
    SpendOnLooks(std::max<int64_t>(count, 0) * items.size());
    for (int64_t i = 0; i < count; ++i) result.insert(result.end(), items.begin(), items.end());
    return result;
  };
  return unit.Is(Type::kString) ? Value(repeat(unit.AsString())) : Value(repeat(unit.AsList()), unit.list_kind());
}

}  // namespace winnow::jinja
