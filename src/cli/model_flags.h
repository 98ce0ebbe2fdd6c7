#pragma once

#include "cli/command.h"
#include "cli/model_source.h"
#include "engine/options.h"
#include "server/served_model.h"

// The flags that commands share. They have vLLM's names wherever vLLM has them.
namespace winnow {

// The model, the device and all else that shapes one step.
void DeclareStepFlags(const Flags& flags, ModelSource& source, EngineOptions& options);

// Those, and the cache, the queue and the text around the engine.
void DeclareModelFlags(const Flags& flags, ModelSource& source, ServingOptions& options);

}  // namespace winnow
