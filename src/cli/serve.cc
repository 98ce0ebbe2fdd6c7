#include <cstdlib>
#include <memory>
#include <string>

#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/values.h"
#include "server/api.h"
#include "server/http.h"

namespace winnow {
namespace {

std::string DefaultHost() {
  const char* host = std::getenv("WINNOW_HOST");  // NOLINT(concurrency-mt-unsafe): nothing writes the environment.
  return host != nullptr && *host != '\0' ? host : "127.0.0.1";
}

class Serve : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--host", "ADDRESS", "Where to listen: 0.0.0.0 is everywhere ($WINNOW_HOST, or 127.0.0.1)",
                [this](const std::string& value) { host_ = value; });
    flags.Value("--port", "N", "0 takes any free one (8000)",
                [this](const std::string& value) { port_ = ParseInt(value, 0, 65535); });
    flags.List("--served-model-name", "NAME", "Names that requests may use; replies use the first (MODEL)",
               options_.served_model_names);
    DeclareModelFlags(flags, options_);
  }

  void Run() override {
    RequireModel(options_.engine);
    HttpServer server(host_, port_);  // First, so that a busy port does not waste the wait for the weights.
    ServedModel model(options_);
    Api api(model);
    server.Run(api);
  }

 private:
  ServingOptions options_;
  std::string host_ = DefaultHost();
  int port_ = 8000;
};

}  // namespace

CommandEntry ServeCommand() { return {"serve", "Serve a model over OpenAI's HTTP API", std::make_shared<Serve>()}; }

}  // namespace winnow
