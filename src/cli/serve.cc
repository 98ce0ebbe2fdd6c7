#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <memory>
#include <string_view>

#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/vllm_flags.h"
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
    // As a variable that is not set would leave it, and anyone could then match it.
    if (std::ranges::count(options_.api.api_keys, "") > 0) throw Error("--api-key must not be empty");
    LogIdleVariables();
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, StopAtOnce);
    // First, so that a busy port does not waste the wait for the weights.
    HttpServer server(address_.host, address_.port);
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

CommandEntry ServeCommand() {
  return {"serve", "Serve a model over OpenAI's and Anthropic's APIs", std::make_shared<Serve>()};
}

}  // namespace winnow
