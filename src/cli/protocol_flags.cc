#include "cli/protocol_flags.h"

#include <optional>
#include <string>

#include "cli/values.h"

namespace winnow {
namespace {

using Text = const std::string&;

void DeclarePrompt(const Flags& flags, ChatOptions& options) {
  flags.Value("--tokenizer-mode", "MODE", "auto, hf, or deepseek_v32 for its encoder in place of a template (auto)",
              [&](Text value) {
                options.tokenizer_mode = static_cast<TokenizerMode>(ParseChoice(value, {"auto", "hf", "deepseek_v32"}));
              });
  flags.Value("--chat-template-content-format", "FORMAT",
              "Text parts reach it as one string, or as openai's list (auto)", [&](Text value) {
                constexpr std::optional<bool> kAsParts[] = {std::nullopt, false, true};
                options.content_as_parts = kAsParts[ParseChoice(value, {"auto", "string", "openai"})];
              });
  flags.Switch("--trust-control-tokens", "Take strings such as <|user|> from users and tools for tokens, as vLLM does",
               options.trust_control_tokens);
  flags.Switch("--exclude-tools-when-tool-choice-none", "Leave tools that may not be called out of the prompt",
               options.exclude_tools_when_tool_choice_none);
}

void DeclareReply(const Flags& flags, ChatOptions& options) {
  flags.Value(
      "--reasoning-parser", "NAME", "glm45, deepseek_v3, deepseek_r1, qwen3 or none (the model's)", [&](Text value) {
        options.parse_reasoning = ParseChoice(value, {"none", "glm45", "deepseek_v3", "deepseek_r1", "qwen3"}) != 0;
      });
  flags.Value(
      "--tool-call-parser", "NAME", "glm45, glm47, deepseek_v32, hermes or none (the model's)", [&](Text value) {
        constexpr CallFormat kFormats[] = {{}, kGlmCalls, kGlmCalls, kDsmlCalls, kJsonCalls};
        options.call_format = kFormats[ParseChoice(value, {"none", "glm45", "glm47", "deepseek_v32", "hermes"})];
      });
  flags.Switch("--enable-auto-tool-choice", "Let the model call tools (on)", options.enable_auto_tool_choice);
}

}  // namespace

void DeclareProtocolFlags(const Flags& flags, ServingOptions& options) {
  DeclarePrompt(flags, options.chat);
  DeclareReply(flags, options.chat);
}

}  // namespace winnow
