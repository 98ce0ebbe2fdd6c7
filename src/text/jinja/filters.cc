#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace winnow::jinja {
namespace {

// Text.

Value String(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return ToText(subject);
}

template <Case kTarget>
Value CaseFilter(const Value& subject, const Arguments& arguments) {
  return ChangeCase(String(subject, arguments).AsString(), kTarget);
}

Value Trim(const Value& subject, const Arguments& arguments) { return CallMethod(ToText(subject), "strip", arguments); }

Value ReplaceFilter(const Value& subject, const Arguments& arguments) {
  const auto [from, to, count] = arguments.Bind({{"old"}, {"new"}, {"count", nullptr}});
  return Replace(ToText(subject), ToText(from), ToText(to), count.Is(Type::kNone) ? -1 : ToCount(count));
}

// `width` is a number of spaces, or the text itself.
std::string Indentation(const Value& width) {
  return (width.Is(Type::kString) ? width : Repeat(" ", width)).AsString();
}

Value Indent(const Value& subject, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.Bind({{"width", 4}, {"first", false}, {"blank", false}});
  const std::string indentation = Indentation(width);
  const std::string source = subject.AsString() + '\n';
  std::string text;
  for (const std::string_view line : SplitLines(source)) {
    if (text.empty() ? first.IsTrue() : blank.IsTrue() || !line.empty()) Append(indentation, text);
    text.append(line) += '\n';
  }
  text.pop_back();
  return text;
}

// transformers' own, which unlike Jinja's escapes no HTML and keeps the keys' order.
Value ToJsonFilter(const Value& subject, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.Bind({{"ensure_ascii", false}, {"indent", nullptr}, {"separators", nullptr}, {"sort_keys", false}});
  JsonStyle style{.ensure_ascii = ensure_ascii.IsTrue(), .sort_keys = sort_keys.IsTrue()};
  if (!indent.Is(Type::kNone)) {
    style.indent = Indentation(indent);
    style.item_separator = ',';
  }
  if (!separators.Is(Type::kNone)) {
    style.item_separator = GetItem(separators, 0).AsString();
    style.key_separator = GetItem(separators, 1).AsString();
  }
  return ToJson(subject, style);
}

// Numbers.

// The decimal number that is all of `subject`, if it is a string.
template <typename Number>
std::optional<Number> Parse(const Value& subject) {
  if (!subject.Is(Type::kString)) return std::nullopt;
  std::string_view text = Strip(subject.AsString(), Side::kBoth);
  if (text.starts_with('+')) text.remove_prefix(1);
  SpendOnLooks(text.size());
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

std::optional<double> ToFloat(const Value& subject) {
  return subject.IsNumber() || subject.Is(Type::kUndefined) ? subject.AsFloat() : Parse<double>(subject);
}

Value Float(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({{"default", 0.0}});
  const auto number = ToFloat(subject);
  return number ? *number : fallback;
}

Value Int(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({{"default", 0}});
  if (subject.IsInteger()) return subject.AsInteger();
  if (const auto integer = Parse<int64_t>(subject)) return Integer{*integer};
  const auto number = ToFloat(subject);
  if (!number || !std::isfinite(*number)) return fallback;
  if (std::abs(*number) > 0x1p120) throw Error("an integer is too large");
  return static_cast<Integer>(*number);
}

Value Abs(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return std::signbit(subject.AsFloat()) ? Negate(subject) : Add(subject, 0);
}

// Collections.

// Follows a path such as "function.name" or "content.0". None is the item itself.
Value Select(Value item, const Value& path, const Value& fallback = nullptr) {
  const auto follow = [&](const Value& key) {
    item = GetItem(item, key);
    if (item.Is(Type::kUndefined) && !fallback.Is(Type::kNone)) item = fallback;
  };
  if (path.Is(Type::kString)) {
    for (const std::string_view step : Split(path.AsString(), ".", -1, Side::kLeft)) {
      const auto index = Parse<size_t>(step);
      follow(index ? Value(*index) : Value(step));
    }
  } else if (!path.Is(Type::kNone)) {
    follow(path);
  }
  return item;
}

// What the sorting filters compare.
struct SortKey {
  Value operator()(const Value& item) const {
    const Value key = Select(item, path);
    return key.Is(Type::kString) && !case_sensitive.IsTrue() ? ChangeCase(key.AsString(), Case::kLower) : key;
  }

  Value path;
  Value case_sensitive;
};

List ItemsOf(const Value& subject) {
  const Value items = Iterate(subject);
  SpendSteps(items.AsList().size());
  return items.AsList();
}

List Sorted(List items, const SortKey& key, const Value& reverse) {
  const auto is_before = [&](const Value& a, const Value& b) {
    SpendSteps(1);
    return a != b && (reverse.IsTrue() ? IsLess(b, a) : IsLess(a, b));
  };
  std::ranges::stable_sort(items, is_before, key);
  return items;
}

Value Default(const Value& subject, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.Bind({{"default_value", ""}, {"boolean", false}});
  return subject.Is(Type::kUndefined) || (if_false.IsTrue() && !subject.IsTrue()) ? fallback : subject;
}

Value LengthFilter(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return Length(subject);
}

Value ListFilter(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return ItemsOf(subject);
}

template <Side kSide>
Value EndItem(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  const Value items = Iterate(subject);
  if (items.AsList().empty()) return {};
  return kSide == Side::kLeft ? items.AsList().front() : items.AsList().back();
}

Value Reverse(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  if (subject.Is(Type::kString)) return GetSlice(subject, nullptr, nullptr, -1);
  List items = ItemsOf(subject);
  std::ranges::reverse(items);
  return {std::move(items), subject.list_kind() == ListKind::kGenerator ? ListKind::kList : ListKind::kGenerator};
}

List Entries(const Value& mapping) {
  if (!mapping.Is(Type::kDict)) mapping.FailAs("a mapping");
  return CallMethod(mapping, "items", {}).AsList();
}

Value Items(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return {subject.Is(Type::kUndefined) ? List() : Entries(subject), ListKind::kGenerator};
}

Value Join(const Value& subject, const Arguments& arguments) {
  const auto [separator, path] = arguments.Bind({{"d", ""}, {"attribute", nullptr}});
  const List items = ItemsOf(subject);
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) AppendText(separator, text);
    AppendText(Select(item, path), text);
  }
  return text;
}

Value Sort(const Value& subject, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.Bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", nullptr}});
  return Sorted(ItemsOf(subject), {path, case_sensitive}, reverse);
}

Value DictSort(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] =
      arguments.Bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  if (by != "key" && by != "value") throw Error("dictsort sorts by 'key' or by 'value'");
  return Sorted(Entries(subject), {by == "key" ? 0 : 1, case_sensitive}, reverse);
}

template <bool kLargest>
Value Extreme(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.Bind({{"case_sensitive", false}, {"attribute", nullptr}});
  return GetItem(Sorted(ItemsOf(subject), {path, case_sensitive}, kLargest), 0);
}

Value Unique(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.Bind({{"case_sensitive", false}, {"attribute", nullptr}});
  List seen;
  List items;
  for (const Value& item : ItemsOf(subject)) {
    Value key = SortKey{path, case_sensitive}(item);
    if (key.Is(Type::kDict)) key.FailAs("a value that can be hashed");
    if (std::ranges::find(seen, key) != seen.end()) continue;
    seen.push_back(std::move(key));
    items.push_back(item);
  }
  return {std::move(items), ListKind::kGenerator};
}

// Removes the first argument, leaving those of the filter or test that another filter applies.
Value PopArgument(Arguments& arguments) {
  if (arguments.positional.empty()) throw Error("'{}' needs more arguments", arguments.callee);
  SpendSteps(arguments.positional.size() + arguments.named.size());
  Value first = std::move(arguments.positional.front());
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

Value Map(const Value& subject, const Arguments& arguments) {
  List items = subject.IsTrue() ? ItemsOf(subject) : List();
  if (arguments.positional.empty()) {
    const auto [path, fallback] = arguments.Bind({{"attribute"}, {"default", nullptr}});
    for (Value& item : items) item = Select(item, path, fallback);
  } else {
    if (std::ssize(arguments.positional) > kMaxNesting) throw Error("'map' has too many arguments");
    Arguments rest = arguments;
    const Builtin filter = FindFilter(PopArgument(rest).AsString());
    for (Value& item : items) item = filter(item, rest);
  }
  return {std::move(items), ListKind::kGenerator};
}

// select, reject, selectattr and rejectattr.
template <bool kKeepIf, bool kByAttribute>
Value Choose(const Value& subject, const Arguments& arguments) {
  Arguments rest = arguments;
  const Value path = kByAttribute ? PopArgument(rest) : nullptr;
  const Builtin test = rest.positional.empty() ? nullptr : FindTest(PopArgument(rest).AsString());
  List items = subject.IsTrue() ? ItemsOf(subject) : List();
  std::erase_if(items, [&](const Value& item) {
    const Value tested = Select(item, path);
    return (test != nullptr ? test(tested, rest) : tested).IsTrue() != kKeepIf;
  });
  return {std::move(items), ListKind::kGenerator};
}

}  // namespace

Builtin FindFilter(std::string_view name) {
  static const std::map<std::string_view, Builtin> filters = {
      {"abs", Abs},
      {"capitalize", CaseFilter<Case::kCapitalized>},
      {"count", LengthFilter},
      {"d", Default},
      {"default", Default},
      {"dictsort", DictSort},
      {"first", EndItem<Side::kLeft>},
      {"float", Float},
      {"indent", Indent},
      {"int", Int},
      {"items", Items},
      {"join", Join},
      {"last", EndItem<Side::kRight>},
      {"length", LengthFilter},
      {"list", ListFilter},
      {"lower", CaseFilter<Case::kLower>},
      {"map", Map},
      {"max", Extreme<true>},
      {"min", Extreme<false>},
      {"reject", Choose<false, false>},
      {"rejectattr", Choose<false, true>},
      {"replace", ReplaceFilter},
      {"reverse", Reverse},
      {"safe", String},
      {"select", Choose<true, false>},
      {"selectattr", Choose<true, true>},
      {"sort", Sort},
      {"string", String},
      {"tojson", ToJsonFilter},
      {"trim", Trim},
      {"unique", Unique},
      {"upper", CaseFilter<Case::kUpper>},
  };
  const auto found = filters.find(name);
  if (found == filters.end()) throw Error("the filter '{}' is not supported", name);
  return found->second;
}

}  // namespace winnow::jinja
