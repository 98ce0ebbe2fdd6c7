// Jinja's tests: what may follow `is`.

#include <map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace winnow::jinja {
namespace {

template <Type... kTypes>
Value HasType(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return (subject.Is(kTypes) || ...);
}

Value IsDefined(const Value& subject, const Arguments& arguments) {
  return !HasType<Type::kUndefined>(subject, arguments).IsTrue();
}

template <bool kValue>
Value IsBoolean(const Value& subject, const Arguments& arguments) {
  return HasType<Type::kBool>(subject, arguments).IsTrue() && subject.IsTrue() == kValue;
}

constexpr Builtin kIsIterable = HasType<Type::kUndefined, Type::kString, Type::kList, Type::kDict>;

Value IsSequence(const Value& subject, const Arguments& arguments) {
  return kIsIterable(subject, arguments).IsTrue() && subject.list_kind() <= ListKind::kRange;
}

template <int kRemainder>
Value HasParity(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return FindOperator("%")(subject, 2) == kRemainder;
}

// Applies the operator spelled `kSymbol`.
template <char... kSymbol>
Value Operator(const Value& subject, const Arguments& arguments) {
  static constexpr char kSpelling[] = {kSymbol..., '\0'};
  const auto [other] = arguments.Bind({{"other"}});
  return FindOperator(kSpelling)(subject, other);
}

Value IsDivisibleBy(const Value& subject, const Arguments& arguments) { return Operator<'%'>(subject, arguments) == 0; }

}  // namespace

Builtin FindTest(std::string_view name) {
  static const std::map<std::string_view, Builtin> tests = {
      {"boolean", HasType<Type::kBool>},
      {"defined", IsDefined},
      {"divisibleby", IsDivisibleBy},
      {"even", HasParity<0>},
      {"false", IsBoolean<false>},
      {"float", HasType<Type::kFloat>},
      {"in", Operator<'i', 'n'>},
      {"integer", HasType<Type::kInteger>},
      {"iterable", kIsIterable},
      {"mapping", HasType<Type::kDict>},
      {"none", HasType<Type::kNone>},
      {"number", HasType<Type::kBool, Type::kInteger, Type::kFloat>},
      {"odd", HasParity<1>},
      {"sequence", IsSequence},
      {"string", HasType<Type::kString>},
      {"true", IsBoolean<true>},
      {"undefined", HasType<Type::kUndefined>},
      {"==", Operator<'=', '='>},
      {"eq", Operator<'=', '='>},
      {"equalto", Operator<'=', '='>},
      {"!=", Operator<'!', '='>},
      {"ne", Operator<'!', '='>},
      {"lt", Operator<'<'>},
      {"le", Operator<'<', '='>},
      {"gt", Operator<'>'>},
      {"ge", Operator<'>', '='>},
  };
  const auto found = tests.find(name);
  if (found == tests.end()) throw Error("the test '{}' is not supported", name);
  return found->second;
}

}  // namespace winnow::jinja
