#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/command.h"
#include "cli/flags/model_source.h"
#include "server/generation/served_model.h"

// What `generate` and `chat` share: they send the requests that the server would get, and print the answers.
namespace winnow {

struct Message {
  std::string role;
  std::string content;
};

class Console {
 public:
  void Declare(const Flags& flags);
  void LoadModel();

  // These stream an answer to standard output, report its speed on standard error, and return its text.
  std::string Reply(const std::vector<Message>& conversation);
  std::string Continue(const std::string& text);

 private:
  std::string Generate(std::vector<int32_t> prompt);

  ModelSource source_;
  ServingOptions options_;
  std::optional<std::string> system_;
  std::optional<int> max_tokens_;
  std::vector<std::pair<std::string, double>> sampling_;  // Fields of a request.
  std::unique_ptr<ServedModel> model_;
};

}  // namespace winnow
