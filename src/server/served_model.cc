#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace winnow {
namespace {

std::filesystem::path TokenizerFolder(const ServingOptions& options) {
  return options.tokenizer.value_or(options.engine.model);
}

GenerationConfig LoadDefaults(const ServingOptions& options) {
  if (options.generation_config == "vllm") return {};
  if (options.generation_config == "auto") return ReadGenerationConfig(options.engine.model);
  const std::filesystem::path folder = options.generation_config;
  if (!std::filesystem::exists(folder / "generation_config.json")) {
    throw Error("--generation-config must be auto, vllm or a folder with a generation_config.json, not '{}'",
                options.generation_config);
  }
  return ReadGenerationConfig(folder);
}

std::optional<Tokenizer> LoadTokenizer(const ServingOptions& options) {
  if (options.skip_tokenizer_init) return std::nullopt;
  return Tokenizer(TokenizerFolder(options));
}

std::string ReadTemplateSource(const std::string& file_or_source) {
  std::error_code too_long_for_a_name;
  if (std::filesystem::exists(file_or_source, too_long_for_a_name)) return ReadTextFile(file_or_source);
  if (file_or_source.find('{') != std::string::npos) return file_or_source;
  throw Error("--chat-template '{}' is neither a file nor a Jinja template", file_or_source);
}

std::optional<ChatPrompter> LoadPrompter(const ServingOptions& options) {
  const Json kwargs = ParseJsonObject(options.default_chat_template_kwargs, "--default-chat-template-kwargs");
  if (options.skip_tokenizer_init) return std::nullopt;
  const std::filesystem::path folder = TokenizerFolder(options);
  std::optional<ChatTemplate> chat_template = options.chat_template
                                                  ? ChatTemplate(ReadTemplateSource(*options.chat_template), folder)
                                                  : ChatTemplate::Load(folder);
  if (!chat_template) return std::nullopt;
  return ChatPrompter(std::move(*chat_template), kwargs);
}

}  // namespace

ServedModel::ServedModel(const ServingOptions& options)
    : root_(options.root),
      names_(options.served_model_names.empty() ? std::vector{root_} : options.served_model_names),
      defaults_(LoadDefaults(options)),
      tokenizer_(LoadTokenizer(options)),
      prompter_(LoadPrompter(options)),
      metrics_(names_.front()),
      engine_(options.engine) {}

const Tokenizer& ServedModel::RequireTokenizer(const std::string& field) const {
  if (!tokenizer_)
    throw FieldError(field, "Text in {} needs the tokenizer, which --skip-tokenizer-init left out", field);
  return *tokenizer_;
}

std::vector<int32_t> ServedModel::EncodeChat(const Fields& conversation) const {
  const Tokenizer& tokenizer = RequireTokenizer("messages");
  if (!prompter_)
    throw FieldError("messages", "messages need a chat template. The model has none: see --chat-template");
  return tokenizer.Encode(prompter_->Render(conversation), conversation.Bool("add_special_tokens").value_or(false));
}

std::string ServedModel::TokenText(int32_t token) const {
  return tokenizer_ ? tokenizer_->TokenText(token) : fmt::format("token_id:{}", token);
}

}  // namespace winnow
