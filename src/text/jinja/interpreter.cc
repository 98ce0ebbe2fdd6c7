#include "text/jinja/interpreter.h"

#include <deque>
#include <optional>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/jinja/depth_guard.h"
#include "text/jinja/loop.h"
#include "text/jinja/printing.h"

namespace winnow::jinja {
namespace {

using Kind = Expression::Kind;

// Blocks and expressions in progress at once. A recursive macro takes three or four a call.
constexpr int kMaxDepth = 512;

// The variables of the template, of a macro call or of one round of a loop. Names belong to the syntax tree.
class Scope {
 public:
  explicit Scope(const Scope* parent) : parent_(parent) {}

  // It hides any earlier one of that name.
  void Add(std::string_view name, Value value) { variables_.emplace_back(name, std::move(value)); }

  void Set(std::string_view name, Value value) {
    const auto place = PlaceOf(name);
    if (!place) return Add(name, std::move(value));
    variables_[*place].second = std::move(value);
  }

  Value Get(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      if (const auto place = scope->PlaceOf(name)) return scope->variables_[*place].second;
    }
    if (auto function = FindFunction(name)) return std::move(*function);
    return Value::Undefined(name);
  }

 private:
  std::optional<size_t> PlaceOf(std::string_view name) const {
    SpendOnLooks(1 + variables_.size());
    for (size_t place = variables_.size(); place-- > 0;) {
      if (variables_[place].first == name) return place;
    }
    return std::nullopt;
  }

  const Scope* parent_;
  std::vector<std::pair<std::string_view, Value>> variables_;
};

void AssignTo(const Target& target, Value value, Scope& scope) {
  if (target.attribute) {
    Assign(scope.Get(target.names[0]).AsNamespace(), *target.attribute, std::move(value));
  } else if (target.names.size() == 1) {
    scope.Set(target.names[0], std::move(value));
  } else {
    const Value items = Iterate(value);
    if (items.AsList().size() != target.names.size()) {
      throw Error("cannot unpack {} values into {} names", items.AsList().size(), target.names.size());
    }
    for (size_t i = 0; i < target.names.size(); ++i) scope.Set(target.names[i], items.AsList()[i]);
  }
}

class Interpreter {
 public:
  explicit Interpreter(const Dict& variables) {
    top_.Add("namespace", MakeFunction([this](const Arguments& arguments) {
               return Value::Namespace(namespaces_.emplace_back(MakeDict(arguments)));
             }));
    for (const auto& [name, value] : variables) top_.Add(name.AsString(), value);
  }

  std::string Run(const Block& body, const Limits& limits) {
    const Budget budget(limits);
    try {
      return Captured(body, top_);
    } catch (const Error& error) {
      throw Error("line {}: {}", line_, error.what());
    }
  }

 private:
  // What `block` prints.
  std::string Captured(const Block& block, Scope& scope) {
    std::string outer = std::exchange(output_, {});
    Execute(block, scope);
    return std::exchange(output_, std::move(outer));
  }

  Flow Execute(const Block& block, Scope& scope) {
    const DepthGuard guard(depth_, kMaxDepth);
    for (const Statement& statement : block) {
      line_ = statement.line;
      SpendSteps(1);
      const Flow flow = std::visit([&, this](const auto& node) { return this->Execute(node, scope); }, statement.node);
      if (flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  static Flow Execute(Flow flow, Scope& /*scope*/) { return flow; }

  Flow Execute(const Print& node, Scope& scope) {
    AppendText(Evaluate(node.value, scope), output_);
    RequireRoomFor(output_.size());
    return Flow::kNext;
  }

  Flow Execute(const If& node, Scope& scope) {
    for (const auto& [test, body] : node.branches) {
      if (Evaluate(test, scope).IsTrue()) return Execute(body, scope);
    }
    return Execute(node.otherwise, scope);
  }

  Flow Execute(const For& node, Scope& scope) {
    const Value items = Iterate(Evaluate(node.items, scope));
    const auto loop = std::make_shared<Loop>(items, [&](const Value& item) {
      if (!node.filter) return true;
      Scope inner(&scope);
      AssignTo(node.target, item, inner);
      return Evaluate(*node.filter, inner).IsTrue();
    });
    bool finished_a_round = false;  // Jinja runs `else` unless some round reached the body's end.
    for (Flow flow = Flow::kNext; flow != Flow::kBreak && loop->Advance();) {
      Scope inner(&scope);
      inner.Add("loop", Value::FromObject(loop, items));
      AssignTo(node.target, loop->item(), inner);
      flow = Execute(node.body, inner);
      finished_a_round |= flow == Flow::kNext;
    }
    loop->Close();
    Scope inner(&scope);
    return finished_a_round ? Flow::kNext : Execute(node.otherwise, inner);
  }

  Flow Execute(const Set& node, Scope& scope) {
    AssignTo(node.target, Evaluate(node.value, scope), scope);
    return Flow::kNext;
  }

  Flow Execute(const Capture& node, Scope& scope) {
    Scope inner(&scope);
    AssignTo(node.target, Captured(node.body, inner), scope);
    return Flow::kNext;
  }

  Flow Execute(const Macro& node, Scope& scope) {
    scope.Set(node.name,
              MakeFunction([this, &node](const Arguments& arguments) { return CallMacro(node, arguments); }));
    return Flow::kNext;
  }

  Flow Execute(const Generation& node, Scope& scope) {
    Scope inner(&scope);
    return Execute(node.body, inner);
  }

  Value CallMacro(const Macro& macro, const Arguments& arguments) {
    const std::vector<std::string_view> names(macro.parameters.begin(), macro.parameters.end());
    const auto given = arguments.Match(names);
    Scope scope(&top_);
    for (size_t i = 0; i < names.size(); ++i) {
      const std::optional<Value>& value = given[i];
      scope.Set(names[i], value ? *value : Evaluate(macro.defaults[i], scope));
    }
    return Captured(macro.body, scope);
  }

  // An error leaves `line_` at the innermost expression that was in progress.
  Value Evaluate(const Expression& node, const Scope& scope) {
    const DepthGuard guard(depth_, kMaxDepth);
    const int outer_line = std::exchange(line_, node.line);
    SpendSteps(1);
    Value value = Compute(node, scope);
    line_ = outer_line;
    return value;
  }

  Value Compute(const Expression& node, const Scope& scope) {
    const auto operand = [&](size_t index) { return Evaluate(node.operands[index], scope); };
    switch (node.kind) {
      case Kind::kLiteral:
        return node.literal;
      case Kind::kVariable:
        return scope.Get(node.name);
      case Kind::kList:
        return EvaluateAll(node.operands, scope);
      case Kind::kTuple:
        return {EvaluateAll(node.operands, scope), ListKind::kTuple};
      case Kind::kDict:
        return EvaluateDict(node, scope);
      case Kind::kAttribute:
        return GetAttribute(operand(0), node.literal);
      case Kind::kItem:
        return GetItem(operand(0), operand(1));
      case Kind::kSlice:
        return GetSlice(operand(0), operand(1), operand(2), operand(3));
      case Kind::kCall:
      case Kind::kBuiltin:
        return EvaluateCall(node, scope);
      case Kind::kNot:
        return !operand(0).IsTrue();
      case Kind::kNegate:
        return Negate(operand(0));
      case Kind::kAnd:
      case Kind::kOr: {
        Value left = operand(0);
        return left.IsTrue() == (node.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kArithmetic:
      case Kind::kComparison:
        return EvaluateChain(node, scope);
      case Kind::kCondition:
        return operand(operand(0).IsTrue() ? 1 : 2);
    }
    FailCheck("a known kind of expression", __FILE__, __LINE__);
  }

  List EvaluateAll(std::span<const Expression> nodes, const Scope& scope) {
    List values;
    values.reserve(nodes.size());
    for (const Expression& node : nodes) values.push_back(Evaluate(node, scope));
    return values;
  }

  Dict EvaluateDict(const Expression& node, const Scope& scope) {
    const List values = EvaluateAll(node.operands, scope);
    Dict dict;
    for (size_t i = 0; i < values.size(); i += 2) Assign(dict, values[i], values[i + 1]);
    return dict;
  }

  Value EvaluateCall(const Expression& node, const Scope& scope) {
    const Value subject = Evaluate(node.operands[0], scope);
    const size_t first_named = node.operands.size() - node.keywords.size();
    Arguments arguments{node.name, EvaluateAll(std::span(node.operands).subspan(1, first_named - 1), scope)};
    for (size_t i = 0; i < node.keywords.size(); ++i) {
      arguments.named.emplace_back(node.keywords[i], Evaluate(node.operands[first_named + i], scope));
    }
    if (node.kind == Kind::kBuiltin) return node.builtin(subject, arguments);
    if (subject.Is(Type::kUndefined))
      throw Error("the function or method '{}' is undefined or not supported", node.name);
    return subject.AsObject().Call(arguments);
  }

  Value EvaluateChain(const Expression& node, const Scope& scope) {
    const bool compares = node.kind == Kind::kComparison;
    Value left = Evaluate(node.operands[0], scope);
    for (size_t i = 0; i < node.operators.size(); ++i) {
      Value right = Evaluate(node.operands[i + 1], scope);
      Value result = node.operators[i](left, right);
      if (compares && !result.IsTrue()) return false;
      left = compares ? std::move(right) : std::move(result);
    }
    return compares ? true : left;
  }

  std::deque<Dict> namespaces_;
  Scope top_{nullptr};
  std::string output_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace

std::string Render(const Block& body, const Dict& variables, const Limits& limits) {
  return Interpreter(variables).Run(body, limits);
}

}  // namespace winnow::jinja
