#include <unistd.h>

#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/commands/console.h"

namespace winnow {
namespace {

// The next line that is not empty, or nothing at the end of the input.
std::optional<std::string> ReadTurn() {
  std::string line;
  while (line.empty()) {
    if (isatty(STDIN_FILENO) != 0) std::cerr << "> ";
    if (!std::getline(std::cin, line)) return std::nullopt;
    if (line.ends_with('\r')) line.pop_back();
  }
  return line;
}

// Models expect their earlier turns without the reasoning.
std::string WithoutReasoning(const std::string& answer) {
  constexpr std::string_view kEnd = "</think>";
  const size_t end = answer.find(kEnd);
  return end == std::string::npos ? answer : answer.substr(end + kEnd.size());
}

class Chat : public Command {
 public:
  void Declare(const Flags& flags) override { console_.Declare(flags); }

  void Run() override {
    console_.LoadModel();
    LogInfo("Type a message on each line. Ctrl-D ends the chat");
    std::vector<Message> conversation;
    while (const std::optional<std::string> turn = ReadTurn()) {
      conversation.push_back({"user", *turn});
      conversation.push_back({"assistant", WithoutReasoning(console_.Reply(conversation))});
    }
  }

 private:
  Console console_;
};

}  // namespace

CommandEntry ChatCommand() { return {"chat", "Hold a conversation in the terminal", std::make_shared<Chat>()}; }

}  // namespace winnow
