#pragma once

#include <string>

#include "cli/command.h"
#include "cli/model_source.h"
#include "engine/options.h"
#include "server/served_model.h"

// The flags that commands share. They have vLLM's names wherever vLLM has them.
namespace winnow {

struct Address {
  std::string host;
  int port = 8000;
};

// The model, the device and all else that shapes one step. It runs on one rank.
void DeclareStepFlags(const Flags& flags, ModelSource& source, EngineOptions& options);

// Those, and the pipeline, the cache, the queue and the text around the engine.
void DeclareModelFlags(const Flags& flags, ModelSource& source, ServingOptions& options);

// What a server has besides.
void DeclareServerFlags(const Flags& flags, Address& address, ServingOptions& options);

}  // namespace winnow
