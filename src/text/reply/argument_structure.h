#pragma once

#include "text/reply/structure.h"

namespace winnow {

// A call's arguments, as each family's template writes them. `parameters` is in normal form, for arguments.
// XGrammar's own objects take their keys in one order, in which a model that begins with another loses those before it.
Structure Arguments(const CallFormat& format, const Schema& parameters);

}  // namespace winnow
