#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/model_source.h"
#include "engine/options.h"
#include "server/served_model.h"

// The flags that commands share. They have vLLM's names wherever vLLM has them.
namespace winnow {

struct Pipeline {
  int stages = 1;
  std::vector<int> device_ids;  // The GPU of each rank. By default 0, 1, 2...
};

struct Address {
  std::string host;
  int port = 8000;
};

// The model, the device and all else that shapes one step. Without a `pipeline`, more ranks than one are refused.
void DeclareStepFlags(const Flags& flags, ModelSource& source, EngineOptions& options, Pipeline* pipeline = nullptr);

// Those, and the cache, the queue and the text around the engine.
void DeclareModelFlags(const Flags& flags, ModelSource& source, ServingOptions& options, Pipeline* pipeline = nullptr);

// What a server has besides.
void DeclareServerFlags(const Flags& flags, Address& address, ServingOptions& options);

}  // namespace winnow
