#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace winnow::jinja {

// Throws Error, starting with "line N: ", if `source` is malformed or uses a tag, filter or test that we lack.
Block Parse(std::string_view source);

}  // namespace winnow::jinja
