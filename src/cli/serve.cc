#include <memory>
#include <string>

#include "base/environment.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/values.h"
#include "server/api.h"
#include "server/http.h"

namespace winnow {
namespace {

class Serve : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--host", "ADDRESS", "Where to listen: 0.0.0.0 is everywhere ($WINNOW_HOST, or 127.0.0.1)",
                [this](const std::string& value) { host_ = value; });
    flags.Value("--port", "N", "0 takes any free one (8000)",
                [this](const std::string& value) { port_ = ParseInt(value, 0, 65535); });
    flags.List("--served-model-name", "NAME", "Names that requests may use; replies use the first (MODEL)",
               options_.served_model_names);
    DeclareModelFlags(flags, source_, options_);
  }

  void Run() override {
    HttpServer server(host_, port_);  // First, so that a busy port does not waste the wait for the weights.
    source_.Locate(options_);
    ServedModel model(options_);
    Api api(model);
    server.Run(api);
  }

 private:
  ModelSource source_;
  ServingOptions options_;
  std::string host_ = Variable("WINNOW_HOST").value_or("127.0.0.1");
  int port_ = 8000;
};

}  // namespace

CommandEntry ServeCommand() { return {"serve", "Serve a model over OpenAI's HTTP API", std::make_shared<Serve>()}; }

}  // namespace winnow
