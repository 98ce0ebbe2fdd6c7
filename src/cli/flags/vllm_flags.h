#pragma once

#include "cli/command.h"

namespace winnow {

// The flags of `vllm serve` that winnow does not act on. Those that only choose among vLLM's internals are accepted,
// and those that would change what is served are refused. Either way the user is told why.
void DeclareOtherVllmFlags(const Flags& flags);

// Names the VLLM_ variables that are set and have no effect.
void LogIdleVariables();

}  // namespace winnow
