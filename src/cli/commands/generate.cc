#include <memory>
#include <optional>
#include <string>

#include "base/error.h"
#include "cli/commands/commands.h"
#include "cli/commands/console.h"

namespace winnow {
namespace {

class Generate : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--prompt", "TEXT", "The user's message (required)",
                [this](const std::string& value) { prompt_ = value; });
    flags.Switch("--raw", "Continue the prompt as it is, without the chat template", raw_);
    console_.Declare(flags);
  }

  void Run() override {
    if (!prompt_) throw Error("--prompt is required");
    console_.LoadModel();
    if (raw_) {
      console_.Continue(*prompt_);
    } else {
      console_.Reply({{"user", *prompt_}});
    }
  }

 private:
  Console console_;
  std::optional<std::string> prompt_;
  bool raw_ = false;
};

}  // namespace

CommandEntry GenerateCommand() {
  return {"generate", "Print one answer, with its speed", std::make_shared<Generate>()};
}

}  // namespace winnow
