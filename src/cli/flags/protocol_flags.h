#pragma once

#include "cli/command.h"
#include "server/generation/served_model.h"

namespace winnow {

// How a server reads conversations and replies, and whom it answers.
void DeclareProtocolFlags(const Flags& flags, ServingOptions& options);

}  // namespace winnow
