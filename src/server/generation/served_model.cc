#include "server/generation/served_model.h"

#include <nlohmann/json.hpp>

#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "text/deepseek_template.h"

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

bool IsDeepSeekV32(const std::filesystem::path& folder) {
  const Json config = Json::parse(ReadPythonJson(folder / "config.json"), nullptr, /*allow_exceptions=*/false);
  return config.contains("model_type") && config["model_type"] == "deepseek_v32";
}

// Settles `mode`.
std::optional<ChatTemplate> LoadTemplate(const ServingOptions& options, TokenizerMode& mode) {
  const std::filesystem::path folder = TokenizerFolder(options);
  if (options.chat_template) {
    if (mode == TokenizerMode::kDeepSeekV32) throw Error("--tokenizer-mode deepseek_v32 takes no --chat-template");
    return ChatTemplate(ReadTemplateSource(*options.chat_template), folder);
  }
  if (mode != TokenizerMode::kDeepSeekV32) {
    std::optional<ChatTemplate> own = ChatTemplate::Load(folder);
    if (own || mode == TokenizerMode::kHf || !IsDeepSeekV32(options.engine.model)) return own;
    mode = TokenizerMode::kDeepSeekV32;
  }
  return ChatTemplate(kDeepSeekV32Template, folder);
}

std::optional<ChatPrompter> LoadPrompter(const ServingOptions& options, const Tokenizer* tokenizer) {
  const Json kwargs = ParseJsonObject(options.default_chat_template_kwargs, "--default-chat-template-kwargs");
  if (tokenizer == nullptr) return std::nullopt;
  ChatOptions chat = options.chat;
  std::optional<ChatTemplate> chat_template = LoadTemplate(options, chat.tokenizer_mode);
  if (!chat_template) return std::nullopt;
  return ChatPrompter(std::move(*chat_template), *tokenizer, chat, kwargs);
}

constexpr std::string_view kAnyName = "*";

std::vector<std::string> ListNames(const ServingOptions& options) {
  std::vector<std::string> names = options.served_model_names;
  std::erase(names, kAnyName);
  return names.empty() ? std::vector{options.root} : names;
}

EngineOptions WithEosToken(const ServingOptions& options, const Tokenizer* tokenizer) {
  EngineOptions engine = options.engine;
  const auto text = tokenizer != nullptr ? ReadSpecialToken(TokenizerFolder(options), "eos_token") : std::nullopt;
  if (!text) return engine;
  engine.tokenizer_eos_token = tokenizer->FindToken(*text);
  if (!engine.tokenizer_eos_token) {
    LogWarning("eos_token in tokenizer_config.json is '{}', which is no token, so it cannot end a reply", *text);
  }
  return engine;
}

}  // namespace

void ServedModel::CheckText(const ServingOptions& options) {
  Overridden(LoadDefaults(options), options.override_generation_config);
  const std::optional<Tokenizer> tokenizer = LoadTokenizer(options);
  LoadPrompter(options, tokenizer ? &*tokenizer : nullptr);
}

bool ServedModel::IsNamed(const std::string& name) const {
  return takes_any_name_ || std::ranges::count(names_, name) > 0;
}

ServedModel::ServedModel(const ServingOptions& options)
    : root_(options.root),
      names_(ListNames(options)),
      takes_any_name_(std::ranges::count(options.served_model_names, kAnyName) > 0),
      api_(options.api),
      tokenizer_folder_(TokenizerFolder(options)),
      defaults_(Overridden(LoadDefaults(options), options.override_generation_config)),
      tokenizer_(LoadTokenizer(options)),
      prompter_(LoadPrompter(options, tokenizer())),
      metrics_(names_.front()),
      engine_(WithEosToken(options, tokenizer())) {
  if (info().eos_token_ids.empty()) {
    LogWarning("The model names no eos_token_id or eos_token, so only a request's own limits end its reply");
  }
  if (!tokenizer_) return;
  const auto setup = grammar::MakeHelperSetup(options.program, *tokenizer_, info().vocabulary, info().eos_token_ids);
  grammars_.emplace(setup, info().vocabulary);
  matchers_ = std::make_shared<grammar::MatcherHelpers>(setup);
}

const Tokenizer& ServedModel::RequireTokenizer(const std::string& field) const {
  if (!tokenizer_)
    throw FieldError(field, "Text in {} needs the tokenizer, which --skip-tokenizer-init left out", field);
  return *tokenizer_;
}

const ChatPrompter& ServedModel::RequirePrompter() const {
  RequireTokenizer("messages");
  if (!prompter_)
    throw FieldError("messages", "messages need a chat template. The model has none: see --chat-template");
  return *prompter_;
}

const grammar::Compiler& ServedModel::RequireGrammars(const std::string& field) const {
  RequireTokenizer(field);
  return *grammars_;
}

std::string ServedModel::TokenText(int32_t token, bool as_id) const {
  return tokenizer_ && !as_id ? tokenizer_->TokenText(token) : fmt::format("token_id:{}", token);
}

}  // namespace winnow
