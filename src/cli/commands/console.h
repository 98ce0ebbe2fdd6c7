#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/command.h"
#include "cli/flags/model_source.h"
#include "server/generation/generation_request.h"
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

  const std::string& model_name() const { return source_.model; }  // As it was given, if it was.
  std::optional<uint64_t> seed() const { return options_.engine.seed; }
  // The fields of a chat completion.
  Json ChatRequest(const std::vector<Message>& conversation) const;

  // These stream an answer to standard output until it ends or `stop` is set, and report its speed on standard error.
  // The first returns it without its reasoning, as models expect their earlier turns.
  std::string Reply(const std::vector<Message>& conversation, const std::atomic<bool>& stop = false);
  void Continue(const std::string& text);

 private:
  Json SamplingFields() const;
  std::string Generate(GenerationRequest request, const std::atomic<bool>& stop);

  ModelSource source_;
  ServingOptions options_;
  std::optional<std::string> system_;
  std::optional<int> max_tokens_;
  std::vector<std::pair<std::string, double>> sampling_;  // Fields of a request.
  std::unique_ptr<ServedModel> model_;
};

}  // namespace winnow
