#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "checkpoint/config.h"
#include "engine/engine.h"
#include "server/api_options.h"
#include "server/chat/chat_prompt.h"
#include "server/generation/backlog.h"
#include "server/metrics.h"
#include "text/grammar/compiler.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer.h"

namespace winnow {

// The flags that make up a ServedModel, under vLLM's names.
struct ServingOptions {
  EngineOptions engine;
  std::string root;                                  // The model as the user named it: a folder or a hub id.
  std::vector<std::string> served_model_names;       // By default, `root`.
  std::optional<std::filesystem::path> tokenizer;    // A folder. By default, the model's.
  bool skip_tokenizer_init = false;                  // Token ids in, and no text out.
  std::optional<std::string> chat_template;          // A file, or the template itself.
  std::string default_chat_template_kwargs = "{}";   // JSON.
  std::string generation_config = "auto";            // Or "vllm" for neutral defaults, or a folder.
  std::string override_generation_config = "{}";     // JSON.
  std::filesystem::path program = "/proc/self/exe";  // For the helper processes of grammars.
  ChatOptions chat;
  ApiOptions api;
};

// An engine with all that surrounds it: its text, its defaults and its metrics. Any thread may call any method.
class ServedModel {
 public:
  // Throws Error. The weights load last, so that a mistake elsewhere is reported at once.
  explicit ServedModel(const ServingOptions& options);
  // Throws what that would before it came to the engine.
  static void CheckText(const ServingOptions& options);

  const std::vector<std::string>& names() const { return names_; }  // Replies use the first.
  bool IsNamed(const std::string& name) const;
  const std::string& root() const { return root_; }
  const ApiOptions& api() const { return api_; }
  const std::filesystem::path& tokenizer_folder() const { return tokenizer_folder_; }
  const GenerationConfig& defaults() const { return defaults_; }
  const Tokenizer* tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }
  Metrics& metrics() { return metrics_; }
  Backlog& backlog() { return backlog_; }
  const std::shared_ptr<grammar::MatcherHelpers>& matchers() const { return matchers_; }
  Engine& engine() { return engine_; }
  const EngineInfo& info() const { return engine_.info(); }

  // These throw FieldError, also if the tokenizer or the template is missing. See ChatPrompter for `conversation`.
  const Tokenizer& RequireTokenizer(const std::string& field) const;
  const ChatPrompter& RequirePrompter() const;
  const grammar::Compiler& RequireGrammars(const std::string& field) const;
  std::vector<int32_t> EncodeChat(const JsonObject& conversation) const {
    return RequirePrompter().Encode(conversation);
  }

  // One token for display, as its id if that is asked for or there is no tokenizer.
  std::string TokenText(int32_t token, bool as_id = false) const;

 private:
  std::string root_;
  std::vector<std::string> names_;
  bool takes_any_name_;
  ApiOptions api_;
  std::filesystem::path tokenizer_folder_;
  GenerationConfig defaults_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatPrompter> prompter_;
  Metrics metrics_;
  Backlog backlog_;
  Engine engine_;
  std::optional<grammar::Compiler> grammars_;
  std::shared_ptr<grammar::MatcherHelpers> matchers_;
};

}  // namespace winnow
