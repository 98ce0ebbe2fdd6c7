#include <array>
#include <ctime>
#include <map>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace winnow::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.

Value Range(const Arguments& arguments) {
  if (!arguments.named.empty()) throw Error("'range' takes no arguments by name");
  const auto [first, second, third] = arguments.Bind({{"start"}, {"stop", nullptr}, {"step", 1}});
  const bool has_start = arguments.positional.size() > 1;
  const Integer stop = (has_start ? second : first).AsInteger();
  const Integer step = third.AsInteger();
  if (step == 0) throw Error("a range's step cannot be zero");
  List items;
  for (Integer i = has_start ? first.AsInteger() : 0; step > 0 ? i < stop : i > stop; i += step) {
    if (items.size() == kMaxRange) throw Error("a range cannot have more than {} items", kMaxRange);
    items.emplace_back(i);
  }
  return {std::move(items), ListKind::kRange};
}

Value RaiseException(const Arguments& arguments) {
  const auto [message] = arguments.Bind({{"message"}});
  throw Error("{}", ToText(message));
}

Value StrftimeNow(const Arguments& arguments) {
  const auto [format] = arguments.Bind({{"format"}});
  SpendOnLooks(format.AsString().size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const size_t size = std::strftime(text.data(), text.size(), format.AsString().c_str(), &local);
  if (size == 0 && !format.AsString().empty()) throw Error("the result of strftime_now is too long");
  return std::string_view(text.data(), size);
}

class Function : public Object {
 public:
  explicit Function(FunctionBody body) : body_(std::move(body)) {}
  Value Call(const Arguments& arguments) override { return body_(arguments); }

 private:
  FunctionBody body_;
};

}  // namespace

Value MakeFunction(FunctionBody body, const Value& contents) {
  return Value::FromObject(std::make_shared<Function>(std::move(body)), contents);
}

std::optional<Value> FindFunction(std::string_view name) {
  static const std::map<std::string_view, Value> functions = {
      {"dict", MakeFunction([](const Arguments& arguments) -> Value { return MakeDict(arguments); })},
      {"raise_exception", MakeFunction(RaiseException)},
      {"range", MakeFunction(Range)},
      {"strftime_now", MakeFunction(StrftimeNow)},
  };
  const auto found = functions.find(name);
  if (found == functions.end()) return std::nullopt;
  return found->second;
}

Dict MakeDict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) throw Error("'{}' takes at most one argument without a name", arguments.callee);
  Dict dict = arguments.positional.empty() ? Dict() : arguments.positional[0].AsDict();
  SpendSteps(1 + 2 * dict.size());
  for (const auto& [name, value] : arguments.named) Assign(dict, name, value);
  return dict;
}

}  // namespace winnow::jinja
