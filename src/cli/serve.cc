#include <unistd.h>

#include <csignal>
#include <memory>
#include <string_view>

#include "cli/commands.h"
#include "cli/model_flags.h"
#include "server/api.h"
#include "server/http.h"

namespace winnow {
namespace {

// Until the server listens and takes the signals over, there is nothing to finish: a download resumes where it was
// cut, and the driver frees the GPU.
void StopAtOnce(int /*signal*/) {
  constexpr std::string_view kMessage = "\nStopped before the server was ready\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(0);
}

class Serve : public Command {
 public:
  void Declare(const Flags& flags) override {
    DeclareServerFlags(flags, address_, options_);
    DeclareModelFlags(flags, source_, options_);
  }

  void Run() override {
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, StopAtOnce);
    HttpServer server(address_.host,
                      address_.port);  // First, so that a busy port does not waste the wait for the weights.
    source_.Locate(options_);
    options_.engine.log_plan = true;
    ServedModel model(options_);
    Api api(model);
    server.Run(api);
  }

 private:
  ModelSource source_;
  ServingOptions options_;
  Address address_;
};

}  // namespace

CommandEntry ServeCommand() { return {"serve", "Serve a model over OpenAI's HTTP API", std::make_shared<Serve>()}; }

}  // namespace winnow
