#include <algorithm>
#include <map>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace winnow::jinja {
namespace {

std::optional<std::string_view> StringOrNone(const Value& value) {
  if (value.Is(Type::kNone)) return std::nullopt;
  return value.AsString();
}

template <Side kSide>
Value StripMethod(const Value& self, const Arguments& arguments) {
  const auto [characters] = arguments.Bind({{"chars", nullptr}});
  return Strip(self.AsString(), kSide, StringOrNone(characters));
}

template <Side kFrom>
Value SplitMethod(const Value& self, const Arguments& arguments) {
  const auto [separator, count] = arguments.Bind({{"sep", nullptr}, {"maxsplit", -1}});
  const auto parts = Split(self.AsString(), StringOrNone(separator), ToCount(count), kFrom);
  return List(parts.begin(), parts.end());
}

Value SplitLinesMethod(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  const auto lines = SplitLines(self.AsString());
  return List(lines.begin(), lines.end());
}

template <Side kSide>
Value HasAffix(const Value& self, const Arguments& arguments) {
  const auto [affixes] = arguments.Bind({{"affix"}});
  const auto matches = [&text = self.AsString()](const Value& affix) {
    SpendOnLooks(1 + affix.AsString().size());
    return kSide == Side::kLeft ? text.starts_with(affix.AsString()) : text.ends_with(affix.AsString());
  };
  return affixes.list_kind() == ListKind::kTuple ? std::ranges::any_of(affixes.AsList(), matches) : matches(affixes);
}

template <Case kTarget>
Value CaseMethod(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  return ChangeCase(self.AsString(), kTarget);
}

Value ReplaceMethod(const Value& self, const Arguments& arguments) {
  const auto [from, to, count] = arguments.Bind({{"old"}, {"new"}, {"count", -1}});
  return Replace(self.AsString(), from.AsString(), to.AsString(), ToCount(count));
}

Value FindMethod(const Value& self, const Arguments& arguments) {
  const auto [part] = arguments.Bind({{"sub"}});
  const std::string_view text = self.AsString();
  SpendOnSearch(text, part.AsString());
  const size_t found = text.find(part.AsString());
  return found == std::string_view::npos ? Value(-1) : Value(CountCharacters(text.substr(0, found)));
}

Value JoinMethod(const Value& self, const Arguments& arguments) {
  const auto [iterable] = arguments.Bind({{"iterable"}});
  const Value items = Iterate(iterable);
  SpendOnLooks(items.AsList().size());
  std::string text;
  for (const Value& item : items.AsList()) {
    if (&item != items.AsList().data()) Append(self.AsString(), text);
    Append(item.AsString(), text);
  }
  return text;
}

Value Get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.Bind({{"key"}, {"default", nullptr}});
  const Value* found = Find(self.AsDict(), key);
  return found != nullptr ? *found : fallback;
}

enum class Part : uint8_t { kKey, kValue, kBoth };

template <Part kPart>
Value View(const Value& self, const Arguments& arguments) {
  arguments.ExpectNone();
  List items;
  for (const auto& [key, value] : self.AsDict()) {
    if constexpr (kPart == Part::kBoth) {
      items.emplace_back(List{key, value}, ListKind::kTuple);
    } else {
      items.push_back(kPart == Part::kKey ? key : value);
    }
  }
  return {std::move(items), ListKind::kView};
}

// Null if there is none. As in Jinja's immutable sandbox, no method changes its subject.
Builtin FindMethodOf(Type type, std::string_view name) {
  static const std::map<std::pair<Type, std::string_view>, Builtin> methods = {
      {{Type::kString, "capitalize"}, CaseMethod<Case::kCapitalized>},
      {{Type::kString, "endswith"}, HasAffix<Side::kRight>},
      {{Type::kString, "find"}, FindMethod},
      {{Type::kString, "join"}, JoinMethod},
      {{Type::kString, "lower"}, CaseMethod<Case::kLower>},
      {{Type::kString, "lstrip"}, StripMethod<Side::kLeft>},
      {{Type::kString, "replace"}, ReplaceMethod},
      {{Type::kString, "rsplit"}, SplitMethod<Side::kRight>},
      {{Type::kString, "rstrip"}, StripMethod<Side::kRight>},
      {{Type::kString, "split"}, SplitMethod<Side::kLeft>},
      {{Type::kString, "splitlines"}, SplitLinesMethod},
      {{Type::kString, "startswith"}, HasAffix<Side::kLeft>},
      {{Type::kString, "strip"}, StripMethod<Side::kBoth>},
      {{Type::kString, "upper"}, CaseMethod<Case::kUpper>},
      {{Type::kDict, "get"}, Get},
      {{Type::kDict, "items"}, View<Part::kBoth>},
      {{Type::kDict, "keys"}, View<Part::kKey>},
      {{Type::kDict, "values"}, View<Part::kValue>},
  };
  const auto found = methods.find({type, name});
  return found == methods.end() ? nullptr : found->second;
}

}  // namespace

std::optional<Value> BindMethod(const Value& subject, std::string_view name) {
  const Builtin method = FindMethodOf(subject.type(), name);
  if (method == nullptr) return std::nullopt;
  return MakeFunction([=](const Arguments& arguments) { return method(subject, arguments); }, subject);
}

Value CallMethod(const Value& subject, std::string_view name, const Arguments& arguments) {
  const Builtin method = FindMethodOf(subject.type(), name);
  WINNOW_CHECK(method != nullptr);
  return method(subject, arguments);
}

}  // namespace winnow::jinja
