#pragma once

#include <string>

#include "text/jinja/budget.h"
#include "text/jinja/syntax.h"

namespace winnow::jinja {

// Runs a parsed template, which any number of threads may do at once. Of `variables` with one name, the last counts.
// Throws Error starting with "line N: ".
std::string Render(const Block& body, const Dict& variables, const Limits& limits);

}  // namespace winnow::jinja
