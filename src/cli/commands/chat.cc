#include <unistd.h>
#include <nlohmann/json.hpp>

#include <atomic>
#include <csignal>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "cli/client/remote_chat.h"
#include "cli/commands/commands.h"
#include "cli/commands/console.h"
#include "cli/terminal/line_editor.h"

namespace winnow {
namespace {

constexpr const char* kChatHelp = R"(/clear   Forget the conversation
/exit    End the chat, as Ctrl-D does
/help    Show this
Ctrl-C stops an answer, or drops what you have typed. The arrow keys recall earlier messages, and Ctrl-R searches them.
)";

std::atomic<bool> interrupted = false;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

std::optional<std::string> ReadLine() {
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

class Chat : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags_ = flags;
    flags.Value("--url", "URL", "Talk to a running server. MODEL is then its name there (the first that it lists)",
                [this](const std::string& value) { url_ = value; });
    flags.Value("--api-key", "KEY", "That server's ($OPENAI_API_KEY)",
                [this](const std::string& value) { api_key_ = value; });
    console_.Declare(flags);
  }

  void Run() override {
    Connect();
    std::optional<LineEditor> editor;
    if (isatty(STDIN_FILENO) != 0) {
      editor.emplace();
      std::signal(SIGINT, [](int /*number*/) { interrupted = true; });
      LogInfo("Type a message, or /help");
    }
    for (std::optional<std::string> turn; (turn = editor ? editor->Read() : ReadLine()) && turn != "/exit";) {
      if (turn == "/help") {
        fmt::print(stderr, "{}", kChatHelp);
      } else if (turn == "/clear") {
        conversation_.clear();
        LogInfo("The conversation is forgotten");
      } else if (!turn->empty()) {
        Answer(*turn, /*goes_on=*/editor.has_value());
      }
    }
  }

 private:
  void Connect() {
    if (!url_) {
      if (api_key_) throw Error("--api-key goes only with --url");
      return console_.LoadModel();
    }
    for (const std::string& flag : flags_.value().GivenElsewhere()) {
      if (flag != "--model" && flag != "--seed")
        throw Error("{} cannot go with --url, since the server has its own flags", flag);
    }
    remote_.emplace(*url_, api_key_, console_.model_name());
    LogInfo("Talking to {} at {}", remote_->model(), remote_->ShownUrl());
  }

  std::string Reply() {
    if (!remote_) return console_.Reply(conversation_, interrupted);
    Json request = console_.ChatRequest(conversation_);
    if (const std::optional<uint64_t> seed = console_.seed()) request["seed"] = *seed;
    return remote_->Reply(std::move(request), interrupted);
  }

  // If it `goes_on` after an error, the conversation is as it was before the turn.
  void Answer(const std::string& turn, bool goes_on) {
    interrupted = false;
    conversation_.push_back({"user", turn});
    try {
      conversation_.push_back({"assistant", Reply()});
    } catch (const Error& error) {
      if (!goes_on) throw;
      conversation_.pop_back();
      LogError("{}", error.what());
    }
  }

  std::optional<Flags> flags_;
  std::optional<std::string> url_;
  std::optional<std::string> api_key_;
  Console console_;
  std::optional<RemoteChat> remote_;
  std::vector<Message> conversation_;
};

}  // namespace

CommandEntry ChatCommand() {
  return {.name = "chat",
          .summary = "Hold a conversation in the terminal",
          .command = std::make_shared<Chat>(),
          .examples = {"winnow chat HuggingFaceTB/SmolLM2-135M-Instruct", "winnow chat --url http://127.0.0.1:8000"}};
}

}  // namespace winnow
