#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

// The values of a template, which behave as Python's do. All but namespaces are immutable and cheap to copy.
namespace winnow::jinja {

struct Arguments;
class Object;
class Value;

// The limit on the nesting of values, expressions and blocks, which bounds every recursion over them.
inline constexpr int kMaxNesting = 200;

using Integer = __int128_t;  // Holds JSON's signed and unsigned 64-bit integers alike.
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // In order of insertion.

// In the order of Value's alternatives.
enum class Type : uint8_t { kUndefined, kNone, kBool, kInteger, kFloat, kString, kList, kDict, kNamespace, kObject };

// The Python type that a list stands for. A view is what items(), keys() and values() return.
enum class ListKind : uint8_t { kList, kTuple, kRange, kView, kGenerator };

class Value {
 public:
  Value() = default;
  Value(std::nullptr_t) : data_(nullptr) {}
  Value(bool value) : data_(value) {}
  Value(int value) : data_(Integer{value}) {}
  Value(size_t value) : data_(Integer{value}) {}
  Value(Integer value) : data_(value) {}
  Value(double value) : data_(value) {}
  Value(std::string value);
  Value(std::string_view value) : Value(std::string(value)) {}
  Value(const char* value) : Value(std::string(value)) {}
  Value(List items, ListKind kind = ListKind::kList);
  Value(Dict entries);

  // `name` is what was looked for, for messages.
  static Value Undefined(std::string_view name);
  // `attributes` belongs to the rendering, so that a namespace which holds itself does not leak.
  static Value Namespace(Dict& attributes);
  // `contents` is the most deeply nested value that `object` keeps alive.
  static Value FromObject(std::shared_ptr<Object> object, const Value& contents);

  Type type() const { return static_cast<Type>(data_.index()); }
  bool Is(Type expected) const { return type() == expected; }
  bool IsInteger() const { return Is(Type::kInteger) || Is(Type::kBool); }
  bool IsNumber() const { return IsInteger() || Is(Type::kFloat); }
  bool IsTrue() const;
  ListKind list_kind() const { return list_kind_; }

  // Each throws Error for a value of another type. A bool is an integer, and any number is a float.
  Integer AsInteger() const;
  double AsFloat() const;
  const std::string& AsString() const;
  const List& AsList() const;
  const Dict& AsDict() const;
  Dict& AsNamespace() const;
  Object& AsObject() const;

  // Such as "a string" or "undefined 'tools'".
  std::string Describe() const;
  [[noreturn]] void FailAs(std::string_view expected) const;

 private:
  struct Missing {
    std::shared_ptr<const std::string> name;
  };

  void NestAround(const Value& inner);

  std::variant<Missing, std::nullptr_t, bool, Integer, double, std::shared_ptr<const std::string>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, Dict*, std::shared_ptr<Object>>
      data_;
  ListKind list_kind_ = ListKind::kList;
  int nesting_ = 0;
};

bool operator==(const Value& left, const Value& right);

// Null if absent.
const Value* Find(const Dict& dict, const Value& key);
void Assign(Dict& dict, Value key, Value value);

// A function, a macro, a bound method or `loop`.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value Attribute(std::string_view name) { return Value::Undefined(name); }
  virtual Value Call(const Arguments& arguments);
};

struct Arguments {
  struct Parameter {
    std::string_view name;
    std::optional<Value> fallback;  // Without one, the argument is required.
  };

  // Matches the arguments to `names` as Python does. Throws Error on any that is left over.
  std::vector<std::optional<Value>> Match(std::span<const std::string_view> names) const;

  // The value of each parameter.
  void BindInto(std::span<const Parameter> parameters, std::span<Value> values) const;
  template <size_t kCount>
  std::array<Value, kCount> Bind(const Parameter (&parameters)[kCount]) const {
    std::array<Value, kCount> values;
    BindInto(parameters, values);
    return values;
  }

  void ExpectNone() const { Match({}); }

  std::string_view callee;  // For messages.
  List positional;
  Dict named;
};

}  // namespace winnow::jinja
