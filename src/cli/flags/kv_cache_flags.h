#pragma once

#include <string>

#include "cli/command.h"
#include "engine/options.h"

namespace winnow {

// The KV cache's size, and what it keeps.
void DeclareKvCacheFlags(const Flags& flags, EngineOptions& options);
// `host` is where the server listens, by a flag that was declared earlier.
void DeclareKvEventsFlag(const Flags& flags, const std::string& host, EngineOptions& options);

}  // namespace winnow
