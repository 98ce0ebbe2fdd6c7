#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

// What the readers of all protocols' requests share.
namespace winnow {

// The same error, if its field is one that `names` give the request's own name for.
FieldError Renamed(const FieldError& error, std::initializer_list<std::pair<std::string_view, std::string_view>> names);

// How the text parts of a message become one text.
std::string JoinLines(const std::vector<std::string>& texts);

// `list` must be an array of ids below `vocabulary`.
std::vector<int32_t> ReadTokenIds(const Json& list, const std::string& field, int vocabulary);

}  // namespace winnow
