#pragma once

#include <chrono>
#include <string>

#include "cli/command.h"
#include "cli/flags/model_source.h"
#include "comm/cluster.h"
#include "engine/options.h"
#include "server/generation/served_model.h"
#include "server/http/tls.h"

// The flags that commands share. They have vLLM's names wherever vLLM has them.
namespace winnow {

struct ServerOptions {
  std::string host;
  int port = 8000;
  std::chrono::seconds shutdown_timeout{25};
  std::chrono::seconds idle_timeout{120};
  std::chrono::seconds sse_keep_alive_interval{10};
  ClusterOptions cluster;
  TlsOptions tls;
  bool headless = false;
};

// The model, the device and all else that shapes one step. It runs on one rank.
void DeclareStepFlags(const Flags& flags, ModelSource& source, EngineOptions& options);

// Those, and the pipeline, the cache, the queue and the text around the engine.
void DeclareModelFlags(const Flags& flags, ModelSource& source, ServingOptions& options);

// What a server has besides.
void DeclareServerFlags(const Flags& flags, ServerOptions& server, ServingOptions& options);

}  // namespace winnow
