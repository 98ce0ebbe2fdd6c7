#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <utility>

#include "text/jinja/depth_guard.h"

namespace winnow::jinja {
namespace {

using Kind = Expression::Kind;

// Each level of brackets passes through every rule below, which takes several kilobytes of stack.
constexpr int kMaxBrackets = 64;

template <typename Number>
Number ParseNumber(std::string_view text) {
  Number number{};
  if (std::from_chars(text.begin(), text.end(), number).ec != std::errc()) throw Error("{} is out of range", text);
  return number;
}

void AddOperand(Expression& node, Expression operand) {
  node.height = std::max(node.height, operand.height + 1);
  if (node.height > kMaxNesting) throw Error("an expression is nested more than {} deep", kMaxNesting);
  node.operands.push_back(std::move(operand));
}

// One rule for each level of precedence, from the loosest to the tightest.
class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression Conditional() {
    const DepthGuard guard(depth_, kMaxBrackets);
    Expression value = Or();
    while (tokens_.Accept("if")) {
      Expression test = Or();
      Expression otherwise = tokens_.Accept("else") ? Conditional() : Literal({});
      value = Node(Kind::kCondition, std::move(test), std::move(value), std::move(otherwise));
    }
    return value;
  }

  Expression Or() { return Logical("or", Kind::kOr, &ExpressionParser::And); }

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression And() { return Logical("and", Kind::kAnd, &ExpressionParser::Not); }

  Expression Not() {
    if (!tokens_.Accept("not")) return Comparison();
    const DepthGuard guard(depth_, kMaxBrackets);
    return Node(Kind::kNot, Not());
  }

  Expression Comparison() {
    return Chain(Kind::kComparison, {"==", "!=", "<", "<=", ">", ">=", "in", "not in"}, &ExpressionParser::Sum);
  }
  Expression Sum() { return Chain(Kind::kArithmetic, {"+", "-"}, &ExpressionParser::Concatenation); }
  Expression Concatenation() { return Chain(Kind::kArithmetic, {"~"}, &ExpressionParser::Product); }
  Expression Product() { return Chain(Kind::kArithmetic, {"*", "/", "//", "%"}, &ExpressionParser::Filtered); }

  Expression Filtered() {
    Expression value = Signed();
    while (true) {
      if (tokens_.Accept("|")) {
        value = Applied(std::move(value), FindFilter);
        if (tokens_.Accept("(")) AddArguments(value);
      } else if (tokens_.Accept("is")) {
        value = Test(std::move(value));
      } else {
        return value;
      }
    }
  }

  Expression Test(Expression subject) {
    const bool negated = tokens_.Accept("not");
    Expression test = Applied(std::move(subject), FindTest);
    const bool at_operand = tokens_.Peek().kind != Token::Kind::kSymbol || tokens_.IsAt("[") || tokens_.IsAt("{");
    if (tokens_.Accept("(")) {
      AddArguments(test);
    } else if (at_operand && !tokens_.IsAt("else") && !tokens_.IsAt("or") && !tokens_.IsAt("and")) {
      AddOperand(test, Postfixed());
    }
    if (negated) return Node(Kind::kNot, std::move(test));
    return test;
  }

  Expression Signed() {
    if (!tokens_.Accept("-")) return Postfixed();
    const DepthGuard guard(depth_, kMaxBrackets);
    return Node(Kind::kNegate, Signed());
  }

  Expression Postfixed() {
    Expression value = Primary();
    while (true) {
      if (tokens_.Accept(".")) {
        value = Member(std::move(value));
      } else if (tokens_.Accept("[")) {
        value = Subscript(std::move(value));
      } else if (tokens_.Accept("(")) {
        value = Node(Kind::kCall, std::move(value));
        value.name = value.operands[0].name;
        AddArguments(value);
      } else {
        return value;
      }
    }
  }

  Expression Member(Expression subject) {
    if (tokens_.Peek().kind == Token::Kind::kInteger) return Node(Kind::kItem, std::move(subject), Primary());
    Expression attribute = Node(Kind::kAttribute, std::move(subject));
    attribute.name = tokens_.ExpectName();
    attribute.literal = attribute.name;
    return attribute;
  }

  Expression Subscript(Expression subject) {
    const auto bound = [&] { return tokens_.IsAt(":") || tokens_.IsAt("]") ? Literal(nullptr) : Conditional(); };
    Expression node = Node(Kind::kItem, std::move(subject), tokens_.IsAt(":") ? Literal(nullptr) : Conditional());
    if (tokens_.Accept(":")) {
      node.kind = Kind::kSlice;
      AddOperand(node, bound());
      AddOperand(node, tokens_.Accept(":") ? bound() : Literal(nullptr));
    }
    tokens_.Expect("]");
    return node;
  }

  Expression Primary() {
    if (tokens_.Accept("(")) return Parenthesized();
    if (tokens_.Accept("[")) return Items(Node(Kind::kList), "]");
    if (tokens_.Accept("{")) return Items(Node(Kind::kDict), "}");
    switch (tokens_.Peek().kind) {
      case Token::Kind::kName:
        return Name();
      case Token::Kind::kInteger:
        return Literal(Integer{ParseNumber<uint64_t>(tokens_.Take().text)});
      case Token::Kind::kFloat:
        return Literal(ParseNumber<double>(tokens_.Take().text));
      case Token::Kind::kString: {
        std::string text;
        while (tokens_.Peek().kind == Token::Kind::kString) text += tokens_.Take().text;
        return Literal(std::move(text));
      }
      default:
        tokens_.FailExpecting("an expression");
    }
  }

  Expression Name() {
    if (tokens_.Accept("true") || tokens_.Accept("True")) return Literal(true);
    if (tokens_.Accept("false") || tokens_.Accept("False")) return Literal(false);
    if (tokens_.Accept("none") || tokens_.Accept("None")) return Literal(nullptr);
    Expression variable = Node(Kind::kVariable);
    variable.name = tokens_.Take().text;
    return variable;
  }

  Expression Parenthesized() {
    if (tokens_.Accept(")")) return Node(Kind::kTuple);
    Expression first = Conditional();
    if (tokens_.Accept(",")) return Items(Node(Kind::kTuple, std::move(first)), ")");
    tokens_.Expect(")");
    return first;
  }

  Expression Items(Expression node, std::string_view closing) {
    tokens_.ReadItems(closing, [&] {
      AddOperand(node, Conditional());
      if (node.kind != Kind::kDict) return;
      tokens_.Expect(":");
      AddOperand(node, Conditional());
    });
    return node;
  }

  void AddArguments(Expression& call) {
    tokens_.ReadItems(")", [&] {
      if (tokens_.IsAt("=", 1)) {
        call.keywords.emplace_back(tokens_.ExpectName());
        tokens_.Take();
      } else if (!call.keywords.empty()) {
        tokens_.FailExpecting("an argument with a name");
      }
      AddOperand(call, Conditional());
    });
  }

  // The filter or test whose name comes next, without its arguments.
  Expression Applied(Expression subject, Builtin (*find)(std::string_view)) {
    Expression node = Node(Kind::kBuiltin, std::move(subject));
    node.builtin = find(tokens_.Peek().text);
    node.name = tokens_.ExpectName();
    return node;
  }

  Expression Logical(std::string_view word, Kind kind, Rule operand) {
    Expression left = (this->*operand)();
    while (tokens_.Accept(word)) left = Node(kind, std::move(left), (this->*operand)());
    return left;
  }

  Expression Chain(Kind kind, std::initializer_list<std::string_view> symbols, Rule operand) {
    Expression first = (this->*operand)();
    BinaryOperator next = AcceptOperator(symbols);
    if (next == nullptr) return first;
    Expression chain = Node(kind, std::move(first));
    for (; next != nullptr; next = AcceptOperator(symbols)) {
      chain.operators.push_back(next);
      AddOperand(chain, (this->*operand)());
    }
    return chain;
  }

  // Null if none of `symbols` comes next.
  BinaryOperator AcceptOperator(std::initializer_list<std::string_view> symbols) {
    for (const std::string_view symbol : symbols) {
      if (tokens_.Accept(symbol) ||
          (symbol == "not in" && tokens_.IsAt("in", 1) && tokens_.Accept("not") && tokens_.Accept("in"))) {
        return FindOperator(symbol);
      }
    }
    return nullptr;
  }

  template <typename... Operands>
  Expression Node(Kind kind, Operands... operands) const {
    Expression node{kind, tokens_.line()};
    (AddOperand(node, std::move(operands)), ...);
    return node;
  }

  Expression Literal(Value value) const { return MakeLiteral(std::move(value), tokens_.line()); }

  TokenStream& tokens_;
  int depth_ = 0;
};

}  // namespace

Expression ParseExpression(TokenStream& tokens) { return ExpressionParser(tokens).Conditional(); }

Expression ParseUnconditional(TokenStream& tokens) { return ExpressionParser(tokens).Or(); }

Expression MakeLiteral(Value value, int line) {
  return {.kind = Kind::kLiteral, .line = line, .literal = std::move(value)};
}

}  // namespace winnow::jinja
