#pragma once

#include "cli/command.h"
#include "engine/options.h"
#include "server/served_model.h"

// The flags that commands share. They have vLLM's names wherever vLLM has them.
namespace winnow {

// The model, the device and all else that shapes one step.
void DeclareStepFlags(const Flags& flags, EngineOptions& options);

// Those, and the cache, the queue and the text around the engine.
void DeclareModelFlags(const Flags& flags, ServingOptions& options);

// Throws Error unless the flags have named a model's folder.
void RequireModel(const EngineOptions& options);

}  // namespace winnow
