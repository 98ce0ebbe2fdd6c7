#include "text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "text/jinja/depth_guard.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/token_stream.h"

namespace winnow::jinja {
namespace {

// The innermost scope around a statement.
enum class Place : uint8_t { kTop, kLoop, kOther };

class Parser {
 public:
  explicit Parser(TokenStream& tokens) : tokens_(tokens) {}

  // Statements up to a tag named in `ends`, whose name is left unread. With no `ends`, up to the template's end.
  Block ParseBlock(Place place, std::initializer_list<std::string_view> ends) {
    const DepthGuard guard(depth_, kMaxNesting);
    Block block;
    while (tokens_.Peek().kind != Token::Kind::kEnd) {
      const int line = tokens_.line();
      if (tokens_.Accept("{{")) {
        block.push_back({Print{ParseExpression(tokens_)}, line});
        tokens_.Expect("}}");
      } else if (tokens_.Accept("{%")) {
        if (std::ranges::any_of(ends, [&](std::string_view end) { return tokens_.IsAt(end); })) return block;
        block.push_back({ParseTag(place), line});
        tokens_.Expect("%}");
      } else {
        block.push_back({Print{MakeLiteral(tokens_.Take().text, line)}, line});
      }
    }
    if (!std::empty(ends)) tokens_.FailExpecting(fmt::format("'{}'", *std::rbegin(ends)));
    return block;
  }

 private:
  using Node = decltype(Statement::node);

  // Everything from a tag's name up to its last %}.
  Node ParseTag(Place place) {
    const std::string& name = tokens_.ExpectName();
    if (name == "if") return ParseIf(place);
    if (name == "for") return ParseFor();
    if (name == "set") return ParseSet();
    if (name == "generation") return Generation{ParseWholeBody("endgeneration")};
    if (name == "macro") {
      // So a macro sees only the template's top scope, which outlives every reference to the macro.
      if (place != Place::kTop) throw Error("a macro inside a loop or another macro is not supported");
      return ParseMacro();
    }
    if (name == "break" || name == "continue") {
      if (place != Place::kLoop) throw Error("'{}' is not in a loop", name);
      return name == "break" ? Flow::kBreak : Flow::kContinue;
    }
    if (name.starts_with("end") || name == "else" || name == "elif") throw Error("unexpected '{}'", name);
    throw Error("the tag '{}' is not supported", name);
  }

  Block ParseBody(Place place, std::initializer_list<std::string_view> ends) {
    tokens_.Expect("%}");
    return ParseBlock(place, ends);
  }

  Block ParseWholeBody(std::string_view end) {
    Block body = ParseBody(Place::kOther, {end});
    tokens_.Expect(end);
    return body;
  }

  If ParseIf(Place place) {
    If node;
    do {
      node.branches.push_back({ParseExpression(tokens_), ParseBody(place, {"elif", "else", "endif"})});
    } while (tokens_.Accept("elif"));
    if (tokens_.Accept("else")) node.otherwise = ParseBody(place, {"endif"});
    tokens_.Expect("endif");
    return node;
  }

  For ParseFor() {
    Target target = ParseNames();
    tokens_.Expect("in");
    For node{std::move(target), ParseUnconditional(tokens_)};
    if (tokens_.Accept("if")) node.filter = ParseExpression(tokens_);
    if (tokens_.IsAt("recursive")) throw Error("a recursive loop is not supported");
    node.body = ParseBody(Place::kLoop, {"else", "endfor"});
    if (tokens_.Accept("else")) node.otherwise = ParseBody(Place::kOther, {"endfor"});
    tokens_.Expect("endfor");
    return node;
  }

  Node ParseSet() {
    Target target = ParseNames();
    if (target.names.size() == 1 && tokens_.Accept(".")) target.attribute = tokens_.ExpectName();
    if (tokens_.Accept("=")) return Set{std::move(target), ParseExpression(tokens_)};
    return Capture{std::move(target), ParseWholeBody("endset")};
  }

  Macro ParseMacro() {
    Macro node{tokens_.ExpectName()};
    tokens_.Expect("(");
    tokens_.ReadItems(")", [&] {
      const std::string& name = node.parameters.emplace_back(tokens_.ExpectName());
      node.defaults.push_back(tokens_.Accept("=") ? ParseExpression(tokens_)
                                                  : MakeLiteral(Value::Undefined(name), tokens_.line()));
    });
    node.body = ParseWholeBody("endmacro");
    return node;
  }

  Target ParseNames() {
    const bool parenthesized = tokens_.Accept("(");
    Target target;
    do {
      target.names.push_back(tokens_.ExpectName());
    } while (tokens_.Accept(","));
    if (parenthesized) tokens_.Expect(")");
    return target;
  }

  TokenStream& tokens_;
  int depth_ = 0;
};

}  // namespace

Block Parse(std::string_view source) {
  const std::vector<Token> tokens = Lex(source);
  TokenStream stream(tokens);
  try {
    return Parser(stream).ParseBlock(Place::kTop, {});
  } catch (const Error& error) {
    throw Error("line {}: {}", stream.line(), error.what());
  }
}

}  // namespace winnow::jinja
