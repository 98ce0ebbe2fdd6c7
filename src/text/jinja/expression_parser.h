#pragma once

#include "text/jinja/syntax.h"
#include "text/jinja/token_stream.h"

namespace winnow::jinja {

Expression ParseExpression(TokenStream& tokens);

// An expression that stops before an `if`, which in a `for` tag starts the filter.
Expression ParseUnconditional(TokenStream& tokens);

Expression MakeLiteral(Value value, int line);

}  // namespace winnow::jinja
