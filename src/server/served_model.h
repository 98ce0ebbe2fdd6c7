#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "engine/engine.h"
#include "server/chat_prompt.h"
#include "server/json.h"
#include "server/metrics.h"
#include "text/tokenizer.h"

namespace winnow {

// The flags that make up a ServedModel, under vLLM's names.
struct ServingOptions {
  EngineOptions engine;
  std::string root;                                 // The model as the user named it: a folder or a hub id.
  std::vector<std::string> served_model_names;      // By default, `root`.
  std::optional<std::filesystem::path> tokenizer;   // A folder. By default, the model's.
  bool skip_tokenizer_init = false;                 // Token ids in, and no text out.
  std::optional<std::string> chat_template;         // A file, or the template itself.
  std::string default_chat_template_kwargs = "{}";  // JSON.
  std::string generation_config = "auto";           // Or "vllm" for neutral defaults, or a folder.
  ChatOptions chat;
};

// An engine with all that surrounds it: its text, its defaults and its metrics. Any thread may call any method.
class ServedModel {
 public:
  // Throws Error. The weights load last, so that a mistake elsewhere is reported at once.
  explicit ServedModel(const ServingOptions& options);

  const std::vector<std::string>& names() const { return names_; }  // Replies use the first.
  const std::string& root() const { return root_; }
  const GenerationConfig& defaults() const { return defaults_; }
  const Tokenizer* tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }
  Metrics& metrics() { return metrics_; }
  Engine& engine() { return engine_; }
  const EngineInfo& info() const { return engine_.info(); }

  // These throw FieldError, also if the tokenizer or the template is missing. See ChatPrompter for `conversation`.
  const Tokenizer& RequireTokenizer(const std::string& field) const;
  const ChatPrompter& RequirePrompter() const;
  std::vector<int32_t> EncodeChat(const Fields& conversation) const { return RequirePrompter().Encode(conversation); }

  // One token for display, as its id if there is no tokenizer.
  std::string TokenText(int32_t token) const;

 private:
  std::string root_;
  std::vector<std::string> names_;
  GenerationConfig defaults_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatPrompter> prompter_;
  Metrics metrics_;
  Engine engine_;
};

}  // namespace winnow
