#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/value.h"

// The tree of a parsed template.
namespace winnow::jinja {

struct Expression {
  // Each kind, with its operands.
  enum class Kind : uint8_t {
    kLiteral,     // None.
    kVariable,    // None.
    kList,        // The items.
    kTuple,       // The items.
    kDict,        // Keys and values in turn.
    kAttribute,   // The subject.
    kItem,        // The subject and the key.
    kSlice,       // The subject, start, stop and step.
    kCall,        // The function, then the arguments.
    kBuiltin,     // The subject of a filter or test, then the arguments.
    kNot,         // One.
    kNegate,      // One.
    kAnd,         // Two.
    kOr,          // Two.
    kArithmetic,  // One more than there are operators, which apply from left to right.
    kComparison,  // Likewise, but each operator compares its two neighbours, as in a < b < c.
    kCondition,   // The test, the value if it holds, and the value if not.
  };

  Kind kind;
  int line;
  std::vector<Expression> operands;
  int height = 1;

  Value literal;                          // Also an attribute's name.
  std::string name;                       // Of a variable, or of what is called.
  std::vector<BinaryOperator> operators;  // Of kArithmetic and kComparison.
  Builtin builtin = nullptr;
  List keywords;  // The names of the last arguments.
};

struct Statement;
using Block = std::vector<Statement>;

// What `set` and `for` assign to: a variable, several to unpack into, or an attribute of a namespace.
struct Target {
  std::vector<std::string> names;
  std::optional<std::string> attribute;
};

// {{ value }}, or plain text.
struct Print {
  Expression value;
};

struct If {
  struct Branch {
    Expression test;
    Block body;
  };
  std::vector<Branch> branches;
  Block otherwise;
};

struct For {
  Target target;
  Expression items;
  std::optional<Expression> filter;
  Block body;
  Block otherwise;
};

struct Set {
  Target target;
  Expression value;
};

// {% set target %}body{% endset %}
struct Capture {
  Target target;
  Block body;
};

struct Macro {
  std::string name;
  std::vector<std::string> parameters;
  std::vector<Expression> defaults;  // One for each parameter; undefined where the template gives none.
  Block body;
};

// transformers' mark on the assistant's text. It only gives its body a scope.
struct Generation {
  Block body;
};

// How a statement ends. As a statement: {% break %} or {% continue %}.
enum class Flow : uint8_t { kNext, kBreak, kContinue };

struct Statement {
  std::variant<Print, If, For, Set, Capture, Macro, Generation, Flow> node;
  int line;
};

}  // namespace winnow::jinja
