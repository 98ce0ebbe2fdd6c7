#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "text/jinja/value.h"

// The filters, tests, methods and functions that a template can name.
namespace winnow::jinja {

// A filter, a test or a method of `subject`.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

// These throw Error if `name` is not supported.
Builtin FindFilter(std::string_view name);
Builtin FindTest(std::string_view name);

// `subject.name` as a function, if there is such a method.
std::optional<Value> BindMethod(const Value& subject, std::string_view name);
Value CallMethod(const Value& subject, std::string_view name, const Arguments& arguments);

// `contents` is as for Value::FromObject.
using FunctionBody = std::function<Value(const Arguments&)>;
Value MakeFunction(FunctionBody body, const Value& contents = {});

// A global function. `namespace` is the interpreter's own.
std::optional<Value> FindFunction(std::string_view name);

// Python's dict().
Dict MakeDict(const Arguments& arguments);

}  // namespace winnow::jinja
