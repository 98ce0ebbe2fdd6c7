#include "text/jinja/value.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/budget.h"

namespace winnow::jinja {
namespace {

std::shared_ptr<const std::string> Share(std::string text) {
  SpendSteps(1);
  SpendOnBytes(text.size());
  RequireRoomFor(text.size());
  return std::make_shared<const std::string>(std::move(text));
}

}  // namespace

Value::Value(std::string value) : data_(Share(std::move(value))) {}

Value::Value(List items, ListKind kind) : list_kind_(kind) {
  SpendSteps(1 + items.size());
  for (const Value& item : items) NestAround(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict entries) {
  SpendSteps(1 + 2 * entries.size());
  for (const auto& [key, value] : entries) {
    NestAround(key);
    NestAround(value);
  }
  data_ = std::make_shared<const Dict>(std::move(entries));
}

Value Value::Undefined(std::string_view name) {
  Value value;
  value.data_ = Missing{Share(std::string(name))};
  return value;
}

Value Value::Namespace(Dict& attributes) {
  Value value;
  value.data_ = &attributes;
  return value;
}

Value Value::FromObject(std::shared_ptr<Object> object, const Value& contents) {
  Value value;
  value.NestAround(contents);
  value.data_ = std::move(object);
  return value;
}

void Value::NestAround(const Value& inner) {
  nesting_ = std::max(nesting_, inner.nesting_ + 1);
  if (nesting_ > kMaxNesting) throw Error("a value is nested more than {} deep", kMaxNesting);
}

bool Value::IsTrue() const {
  switch (type()) {
    case Type::kUndefined:
    case Type::kNone:
      return false;
    case Type::kBool:
    case Type::kInteger:
    case Type::kFloat:
      return AsFloat() != 0;
    case Type::kString:
      return !AsString().empty();
    case Type::kList:
      return list_kind_ == ListKind::kGenerator || !AsList().empty();
    case Type::kDict:
      return !AsDict().empty();
    default:
      return true;
  }
}

Integer Value::AsInteger() const {
  if (!IsInteger()) FailAs("an integer");
  return Is(Type::kBool) ? static_cast<Integer>(std::get<bool>(data_)) : std::get<Integer>(data_);
}

double Value::AsFloat() const {
  if (!IsNumber()) FailAs("a number");
  return IsInteger() ? static_cast<double>(AsInteger()) : std::get<double>(data_);
}

const std::string& Value::AsString() const {
  if (!Is(Type::kString)) FailAs("a string");
  return *std::get<std::shared_ptr<const std::string>>(data_);
}

const List& Value::AsList() const {
  if (!Is(Type::kList)) FailAs("a list");
  return *std::get<std::shared_ptr<const List>>(data_);
}

const Dict& Value::AsDict() const {
  if (!Is(Type::kDict)) FailAs("a mapping");
  return *std::get<std::shared_ptr<const Dict>>(data_);
}

Dict& Value::AsNamespace() const {
  if (!Is(Type::kNamespace)) FailAs("a namespace");
  return *std::get<Dict*>(data_);
}

Object& Value::AsObject() const {
  if (!Is(Type::kObject)) FailAs("a function");
  return *std::get<std::shared_ptr<Object>>(data_);
}

std::string Value::Describe() const {
  static constexpr std::array kTypes = {"undefined", "none",   "a boolean", "an integer",  "a float",
                                        "a string",  "a list", "a mapping", "a namespace", "a function or loop"};
  static constexpr std::array kLists = {"a list", "a tuple", "a range", "a view of a mapping", "a generator"};
  if (const auto* missing = std::get_if<Missing>(&data_); missing != nullptr && missing->name) {
    return fmt::format("undefined '{}'", *missing->name);
  }
  return Is(Type::kList) ? kLists[static_cast<size_t>(list_kind_)] : kTypes[data_.index()];
}

void Value::FailAs(std::string_view expected) const { throw Error("expected {}, found {}", expected, Describe()); }

bool operator==(const Value& left, const Value& right) {
  SpendOnLooks(1);
  if (left.IsInteger() && right.IsInteger()) return left.AsInteger() == right.AsInteger();
  if (left.IsNumber() && right.IsNumber()) return left.AsFloat() == right.AsFloat();
  if (left.type() != right.type()) return false;
  switch (left.type()) {
    case Type::kString:
      if (left.AsString().size() == right.AsString().size()) SpendOnBytes(left.AsString().size());
      return left.AsString() == right.AsString();
    case Type::kList:
      return left.list_kind() == right.list_kind() && left.AsList() == right.AsList();
    case Type::kDict:
      return left.AsDict().size() == right.AsDict().size() &&
             std::ranges::all_of(left.AsDict(), [&](const auto& entry) {
               const Value* other = Find(right.AsDict(), entry.first);
               return other != nullptr && *other == entry.second;
             });
    case Type::kNamespace:
      return &left.AsNamespace() == &right.AsNamespace();
    case Type::kObject:
      return &left.AsObject() == &right.AsObject();
    default:
      return true;
  }
}

const Value* Find(const Dict& dict, const Value& key) {
  const auto found = std::ranges::find(dict, key, &Dict::value_type::first);
  return found == dict.end() ? nullptr : &found->second;
}

void Assign(Dict& dict, Value key, Value value) {
  const auto found = std::ranges::find(dict, key, &Dict::value_type::first);
  if (found == dict.end()) {
    dict.emplace_back(std::move(key), std::move(value));
  } else {
    found->second = std::move(value);
  }
}

Value Object::Call(const Arguments& arguments) { throw Error("'{}' cannot be called", arguments.callee); }

std::vector<std::optional<Value>> Arguments::Match(std::span<const std::string_view> names) const {
  SpendOnLooks(names.size() * named.size());
  if (positional.size() > names.size()) {
    throw Error("'{}' takes at most {} arguments, not {}", callee, names.size(), positional.size());
  }
  std::vector<std::optional<Value>> values(positional.begin(), positional.end());
  values.resize(names.size());
  for (const auto& [name, value] : named) {
    const size_t index = std::ranges::find(names, name.AsString()) - names.begin();
    if (index == names.size()) throw Error("'{}' has no parameter '{}'", callee, name.AsString());
    if (values[index]) throw Error("'{}' got two values for '{}'", callee, name.AsString());
    values[index] = value;
  }
  return values;
}

void Arguments::BindInto(std::span<const Parameter> parameters, std::span<Value> values) const {
  std::vector<std::string_view> names(parameters.size());
  std::ranges::transform(parameters, names.begin(), &Parameter::name);
  const auto given = Match(names);
  for (size_t i = 0; i < values.size(); ++i) {
    const std::optional<Value>& value = given[i] ? given[i] : parameters[i].fallback;
    if (!value) throw Error("'{}' needs the argument '{}'", callee, names[i]);
    values[i] = *value;
  }
}

}  // namespace winnow::jinja
