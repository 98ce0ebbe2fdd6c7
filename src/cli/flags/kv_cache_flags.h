#pragma once

#include "cli/command.h"
#include "engine/options.h"

namespace winnow {

// The KV cache's size, and what it keeps.
void DeclareKvCacheFlags(const Flags& flags, EngineOptions& options);

}  // namespace winnow
