#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace winnow {

// The pattern of a schema's `format`, if it is one of the usual ones. It leaves out rare forms.
std::optional<std::string> FormatPattern(std::string_view format);

// `pattern`, unless it is one that pydantic or zod writes with a lookahead. Then it is a narrower one without.
std::string WithoutKnownLookahead(std::string_view pattern);

}  // namespace winnow
