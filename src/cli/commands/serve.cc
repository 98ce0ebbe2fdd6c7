#include <algorithm>
#include <cctype>
#include <memory>
#include <optional>
#include <string>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "cli/commands/commands.h"
#include "cli/commands/supervisor.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/values.h"
#include "cli/flags/vllm_flags.h"
#include "cli/version.h"
#include "comm/cluster.h"
#include "server/api.h"
#include "server/http/server.h"

namespace winnow {
namespace {

// A variable that was not set leaves a key empty, and a file with CRLF leaves one that no header can match.
void CheckKey(const std::string& key) {
  if (key.empty())
    throw Error("--api-key must not be empty, and nor must VLLM_API_KEY. To serve without a key, give neither");
  if (std::isspace(static_cast<unsigned char>(key.front())) != 0 ||
      std::isspace(static_cast<unsigned char>(key.back())) != 0) {
    throw Error("--api-key or VLLM_API_KEY has a space or a line end around it, which no client can send");
  }
}

void ReadStatsInterval(LogOptions& options) try {
  const std::optional<std::string> text = Variable("VLLM_LOG_STATS_INTERVAL");
  if (!text) return;
  options.stats_interval = std::chrono::duration<double>(ParseNumber(*text));
  if (options.stats_interval.count() <= 0) throw Error("must be above 0, not {}", *text);
} catch (const Error& error) {
  throw Error("VLLM_LOG_STATS_INTERVAL {}", error.what());
}

class Serve : public Command {
 public:
  void Declare(const Flags& flags) override {
    DeclareModelFlags(flags, source_, options_);
    DeclareServerFlags(flags, server_, options_);
  }

  void Run() override {
    std::ranges::for_each(options_.api.api_keys, CheckKey);
    if (server_.headless != (server_.cluster.host > 0)) {
      throw Error("--headless goes with a --node-rank above 0, and only then: host 0 alone serves HTTP");
    }
    ReadStatsInterval(options_.api.log);
    Supervisor::TakeSignals();
    LogIdleVariables();
    options_.engine.log_plan = true;
    if (server_.headless) {
      Follow();
    } else {
      Lead();
    }
  }

 private:
  void Lead() {
    // First, so that a busy port does not waste the wait for the weights.
    HttpServer server(server_.host, server_.port, server_.tls, server_.idle_timeout, server_.sse_keep_alive_interval);
    options_.api.allowed_hosts.push_back(server.IsOnLoopback() ? server_.host : "*");
    std::unique_ptr<Cluster> cluster;
    std::unique_ptr<ServedModel> model;
    Api api(options_.api);
    RunningServer running(server, api);
    LogInfo("Until the model is ready, {}/health answers 503", server.Url());

    cluster = JoinCluster();
    Supervisor supervisor(cluster.get());
    supervisor.Prepare([&] {
      source_.Locate(options_);
      model = std::make_unique<ServedModel>(options_);
    });
    KeepHeapsShrinking();
    api.Open(*model);
    LogInfo("Listening on {}", server.Url());
    supervisor.Serve(running, model->engine(), options_.api.log, server_.shutdown_timeout);
  }

  void Follow() {
    const std::unique_ptr<Cluster> cluster = JoinCluster();
    Supervisor supervisor(cluster.get());
    std::optional<Engine> engine;
    supervisor.Prepare([&] {
      source_.LocateStages(options_.engine);
      engine.emplace(options_.engine);
    });
    supervisor.Follow();
  }

  // Null on a lone host.
  std::unique_ptr<Cluster> JoinCluster() {
    ClusterOptions& options = server_.cluster;
    if (options.hosts == 1 && options.host == 0) return nullptr;
    if (const int stages = options_.engine.pipeline_parallel_size; stages % options.hosts != 0) {
      throw Error("Each host runs whole stages, so -pp must be a multiple of --nnodes {}, but is {}", options.hosts,
                  stages);
    }
    options.version = VersionAndCommit();
    options.stall_timeout = options_.engine.stall_timeout.value_or(options.stall_timeout);
    auto cluster = std::make_unique<Cluster>(options);
    options_.engine.cluster = cluster.get();
    return cluster;
  }

  ModelSource source_;
  ServingOptions options_;
  ServerOptions server_;
};

}  // namespace

CommandEntry ServeCommand() {
  return {
      .name = "serve",
      .summary = "Serve a model over OpenAI's and Anthropic's APIs, with a web page at /",
      .command = std::make_shared<Serve>(),
      .examples = {
          R"(winnow serve zai-org/GLM-5.2-FP8 -tp 8 --speculative-config '{"method":"mtp","num_speculative_tokens":5}')",
          "winnow serve MODEL -pp 8 --max-model-len 32K      # Cards without a fast link",
          "winnow serve MODEL --cpu-offload-gb auto          # One GPU and much host memory",
          "winnow serve MODEL --host 0.0.0.0 --api-key KEY   # For other machines",
          "winnow plan MODEL --compare                       # Which layout suits this machine?"}};
}

}  // namespace winnow
